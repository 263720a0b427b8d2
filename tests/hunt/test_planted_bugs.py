"""The seeded share finds each of these compiler bugs, planted in the output of a pass."""

from dataclasses import replace

import pytest

import tilery
from support.hunting import SHARE, compare, seeded
from support.toolchains import require_module
from tilery.compiler import driver
from tilery.ir import (
    AddressOf,
    BufferLoad,
    BufferStore,
    Call,
    Const,
    Evaluate,
    For,
    Gemm,
    If,
    Reduce,
    Scope,
    Select,
    build,
)
from tilery.ir.traversal import rewrite
from tilery.passes.runner import name_of


def drop_barriers(node):
    return () if isinstance(node, Evaluate) and node.call.op == "sync_threads" else node


def drop_guards_of_loads(node):
    match node:
        case Select(_, BufferLoad(buffer) as load, Const(0)) if buffer.scope is Scope.GLOBAL:
            return load
    return node


def drop_guards_of_stores(node):
    match node:
        case If(_, (BufferStore(buffer) as store,), ()) if buffer.scope is Scope.GLOBAL:
            return store
    return node


def read_the_first_stage(node):
    if isinstance(node, Gemm) and len(node.b.starts) == 3:
        return replace(node, b=replace(node.b, starts=(build.index(0), *node.b.starts[1:])))
    return node


def wait_for_one_stage_fewer(node):
    match node:
        case Call("async_wait", (Const(pending),)):
            return replace(node, args=(build.const(pending + 1, node.args[0].dtype),))
    return node


def wait_for_the_wrong_parity(node):
    match node:
        case Call("mbarrier_wait", (barrier, parity)):
            return replace(node, args=(barrier, build.call("bit_xor", parity, 1)))
    return node


def put_all_tiles_in_one_place(node):
    match node:
        case Call("reinterpret", (AddressOf(arena),)) if arena.scope is Scope.SHARED:
            return replace(node, args=(AddressOf(arena, (build.index(0),)),))
    return node


def shuffle_with_the_wrong_lane(node):
    match node:
        case Call(op, (value, lane)) if op.startswith("shfl_"):
            return replace(node, args=(value, build.call("add", lane, 1)))
    return node


def truncate_remainders(node):
    return replace(node, op="truncmod") if isinstance(node, Call) and node.op == "floormod" else node


def drop_the_last_iteration_of_odd_loops(node):
    if isinstance(node, For) and (build.as_int(node.stop) or 0) % 2:
        return replace(node, stop=build.call("sub", node.stop, 1))
    return node


def always_clear_reductions(node):
    return replace(node, clear=True) if isinstance(node, Reduce) else node


def never_clear_products(node):
    return replace(node, clear=build.FALSE) if isinstance(node, Gemm) else node


# The last number is the program to try first, to save time.
BUGS = [
    (drop_barriers, "insert_barriers", "cuda-sim", 5),
    (drop_guards_of_loads, "guard_accesses", "cuda-sim", 2),
    (drop_guards_of_stores, "guard_accesses", "cuda-sim", 1),
    (read_the_first_stage, "pipeline_copies", "cuda-sim", 19),
    (wait_for_one_stage_fewer, "pipeline_copies", "cuda-sim", 14),
    (wait_for_the_wrong_parity, "add_producer_warp", "cuda-sim -arch=sm_90a", 54),
    (put_all_tiles_in_one_place, "place_shared_memory", "cuda-sim", 9),
    (shuffle_with_the_wrong_lane, "lower_tiles", "cuda-sim", 33),
    (truncate_remainders, "check_races", "cpu", 2),
    (drop_the_last_iteration_of_odd_loops, "fuse_loops", "cpu", 0),
    (always_clear_reductions, "check_races", "cpu", 498),
    (never_clear_products, "check_races", "cpu", 90),
]


class Unaffected(Exception):
    pass


@pytest.mark.parametrize("bug, after, spec, first", BUGS, ids=[row[0].__name__ for row in BUGS])
def test_the_share_finds(monkeypatch, bug, after, spec, first):
    if spec != "cpu":
        require_module("cuda")
    run_passes = driver.run_passes

    def plant(func):
        if (planted := rewrite(func, bug)) == func:
            raise Unaffected
        return planted

    def run_with_bug(func, passes, **options):
        steps = [each for step in passes for each in (step, *[plant] * (name_of(step) == after))]
        return run_passes(func, steps, **options)

    def is_found_by(number):
        try:
            compare(seeded(number), spec)
        except (AssertionError, tilery.ptxsim.SimulationError, tilery.KernelError):
            return True
        except Unaffected:
            return False
        return False

    monkeypatch.setattr(driver, "run_passes", run_with_bug)
    assert first in SHARE and any(map(is_found_by, [first, *SHARE]))
