"""TileLang's and TVM's module paths, as thin aliases.

This folder is on `tilery.__path__`, so that `compat/utils/tensor.py` is imported as `tilery.utils.tensor`.
Its modules hold no state, since each can be imported under two names.
"""

import logging

from tilery.compat.installing import install

__all__ = ["install", "set_log_level"]


def set_log_level(level: int | str) -> None:
    """Set the level of the "tilery" logger, as a number or a name such as "INFO"."""
    logging.getLogger("tilery").setLevel(level.upper() if isinstance(level, str) else level)
