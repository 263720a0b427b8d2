"""Launches whose parts wait for one another: roles, clusters, `sync_grid` and flags between blocks.

A fiber is a range of a block's warps, with its own copy of the program. It needs no stack: where it must
wait it notes its place and falls through to the end, and it seeks that place when it is run again. All that
it keeps is in the block's scratch memory. So the block's function is plain C that runs its fibers until none
can go on, and `runtime/fibers.h` calls it again when another block has moved.
"""

from tilery.backends.cpu.fibers.instructions import finish_at_once, needs_fibers
from tilery.backends.cpu.fibers.lowering import run_as_fibers

__all__ = ["finish_at_once", "needs_fibers", "run_as_fibers"]
