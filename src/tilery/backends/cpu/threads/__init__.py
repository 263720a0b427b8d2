"""Per-thread code as loops over the threads of a block."""

from tilery.backends.cpu.threads.split import split_threads

__all__ = ["split_threads"]
