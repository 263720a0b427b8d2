"""The passes that take one launch to what the C printer prints."""

from __future__ import annotations

from tilery.backends.cpu.debugging import keep_names
from tilery.backends.cpu.dot_products import use_dot_products
from tilery.backends.cpu.fibers import finish_at_once, needs_fibers, run_as_fibers
from tilery.backends.cpu.fuse import fuse_loops
from tilery.backends.cpu.gemm import lower_gemms
from tilery.backends.cpu.legalize import lower_block_atomics
from tilery.backends.cpu.prefetch import prefetch_rows
from tilery.backends.cpu.threads import split_threads
from tilery.backends.cpu.tile_ops import lower_tile_ops
from tilery.backends.cpu.unwritten import clear_unwritten_tiles
from tilery.backends.cpu.vectorize import vectorize
from tilery.ir import PrimFunc
from tilery.passes.check_races import check_races
from tilery.passes.guard_accesses import guard_accesses
from tilery.passes.legalize import legalize_arithmetic
from tilery.passes.runner import Pass, bound
from tilery.passes.scoped import is_trusted
from tilery.passes.simplify import simplify
from tilery.passes.version_loops import version_loops
from tilery.targets.cpu import CpuModel


def pipeline(launch: PrimFunc, cpu: CpuModel, *, debug_symbols: bool = False) -> list[Pass]:
    if is_trusted(launch):  # It is plain serial loops already, and needs no guards.
        return [legalize_arithmetic, bound(vectorize, cpu=cpu)]
    steps: list[Pass] = [
        simplify,  # Writes out names in indices, which every analysis below reads.
        check_races,
        finish_at_once,
        # These need whole tile operations, to tell them from per-thread code.
        *([run_as_fibers] if needs_fibers(launch) else [clear_unwritten_tiles, split_threads]),
        bound(lower_gemms, cpu=cpu),  # Turns copies into packing, so it precedes their lowering.
        lower_tile_ops,
        lower_block_atomics,
        legalize_arithmetic,
        simplify,
        fuse_loops,  # Before any loop is split into versions.
        version_loops,
        simplify,  # Decides the user's own guards in the interior versions.
        prefetch_rows,
        guard_accesses,
        bound(vectorize, cpu=cpu),  # Late: it turns guards into masks, and its accesses are raw addresses.
        bound(use_dot_products, cpu=cpu),
    ]
    if debug_symbols:  # Statements then run in the order of their lines, and tiles stay whole.
        return [keep_names, *(step for step in steps if step is not fuse_loops)]
    return steps
