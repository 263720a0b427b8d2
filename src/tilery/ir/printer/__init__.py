"""Prints IR as a script: source in the language that `tilery.from_source` reads back exactly.

The front end converts, folds and clips what users write. So a node gets its ordinary spelling only where
that is sure to trace to the very same node, and otherwise one of the explicit forms `T.call` and `T.ir.*`,
which do nothing but build it.
"""

from tilery.ir.printer.functions import SCRIPT_VERSION, VERSION_COMMENT, print_function

__all__ = ["SCRIPT_VERSION", "VERSION_COMMENT", "print_function"]
