"""Runs the output of `lower_tiles` in the interpreter, for any model of a GPU.

Moves and shuffles are spelt out in plain statements, which assert what the hardware would require.
"""

import math
from dataclasses import replace

import tilery
from support.gpu_lowering import MODEL
from tilery import dtypes
from tilery.backends.gpu.groups import launch_of, linear_thread
from tilery.backends.gpu.tiles import lower_tiles
from tilery.compiler.driver import SHARED_PIPELINE
from tilery.ir import Allocate, Assert, Bind, BufferLoad, BufferStore, Call, Evaluate, For, Scope, build
from tilery.ir.traversal import rewrite
from tilery.passes.runner import run_passes
from tilery.passes.simplify import simplify

MODELS = {
    "warps of 32": replace(MODEL, max_shared_bytes=1 << 16),
    "warps of 64": replace(MODEL, warp_size=64, max_shared_bytes=1 << 13),
    "no shuffles": replace(MODEL, warp_size=1),
    "no shuffles or moves": replace(MODEL, warp_size=1, vector_bytes=0, max_shared_bytes=1 << 11),
}


def per_thread(func, model=MODEL):
    steps = [*SHARED_PIPELINE, simplify, lambda func: lower_tiles(func, model)]
    return run_passes(func, steps, verify_each=True)


def interpreted(func, model):
    func = per_thread(func, model)
    launch = launch_of(func)

    def rule(node):
        match node:
            case Evaluate(Call("move", (dst, src, size))):
                assert size.value <= model.vector_bytes
                return _move(dst, src, size.value)
            case Bind(var, Call("shfl_xor", (value, distance))):
                assert distance.value < model.warp_size
                thread = linear_thread(launch)
                lanes = build.buffer("lanes", (math.prod(launch.threads),), var.dtype, Scope.SHARED)
                other = BufferLoad(lanes, (build.call("bit_xor", thread, distance.value),))
                return Allocate(lanes), BufferStore(lanes, (thread,), value), Bind(var, other)
            case Call("min_ordered" | "max_ordered" as op, (a, b)):
                return build.select(build.call("lt" if op == "min_ordered" else "gt", a, b), a, b)
        return node

    return tilery.compile(rewrite(func, rule), target="interpreter")


def _move(dst, src, size_bytes):
    count, lane = size_bytes // src.buffer.dtype.bytes, build.var("lane")
    checks = []
    for address in (dst, src):
        buffer, offset, stride = address.buffer, build.index(0), build.index(1)
        for axis in reversed(range(len(buffer.shape))):
            index, size = (build.cast(each[axis], dtypes.int64) for each in (address.indices, buffer.shape))
            last = build.call("add", index, count - 1 if axis == len(buffer.shape) - 1 else 0)
            checks += [build.call("ge", index, 0), build.call("lt", last, size)]
            step = build.cast(buffer.strides[axis], dtypes.int64) if buffer.strides else stride
            offset = build.call("add", offset, build.call("mul", index, step))
            stride = build.call("mul", stride, size)
        checks.append(build.call("eq", build.call("floormod", offset, count), 0))

    def at(address):
        return (*address.indices[:-1], build.call("add", address.indices[-1], lane))

    copy = BufferStore(dst.buffer, at(dst), BufferLoad(src.buffer, at(src)))
    check = Assert(build.all_of(checks), "a move is aligned and in range")
    return check, For(lane, build.index(0), build.index(count), (copy,))
