"""The instructions of the tensor cores, and those that feed them."""

from __future__ import annotations

from dataclasses import replace

from tilery.ir.ptx import common
from tilery.ir.ptx.row import Instruction


def _mma(depth: int, total: str, kind: str) -> Instruction:
    """A warp computes `d = a @ b + c`, where `a` is 16 x `depth` and `b` is `depth` x 8."""
    register = "f32" if total == "f32" else "b32"
    return Instruction(
        f"d: out {register}[4], a: in b32[4], b: in b32[2], c: in {register}[4]",
        f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{kind}.{kind}.{total} $d, $a, $b, $c;",
        since=89 if kind.startswith("e") else 80,
        orders_memory=False,
    )


def _wgmma(depth: int, total: str, kind: str, a: str) -> Instruction:
    """Four warps begin `d = a @ b`, or with `add` `d += a @ b`, on 64 rows. `b` is a matrix descriptor.

    Only halves can be stored with K as their first axis, which `flip_a` and `flip_b` say.
    """
    register = "f32" if total == "f32" else "b32"
    flips = ("flip_a", "flip_b")[a != "b64" :] if depth == 16 else ()
    return Instruction(
        f"d: inout {register}[n/2], a: {a}, b: b64, add: pred, n: const"
        + "".join(f", {flip}: const" for flip in flips),
        f"wgmma.mma_async.sync.aligned.m64n${{n}}k{depth}.{total}.{kind}.{kind} $d, $a, $b, $add"
        + (", 1, 1" if total == "f32" else "")
        + "".join(f", ${flip}" for flip in flips)
        + ";",
        since=90,
        specific=True,
        completed_by="gemm_wait",
    )


# For each type of operand: the terms in 32 bytes, and the type of their sum.
_KINDS = {
    "f16": (16, "f32"),
    "bf16": (16, "f32"),
    "tf32": (8, "f32"),
    "s8": (32, "s32"),
    "u8": (32, "s32"),
    "e4m3": (32, "f32"),
    "e5m2": (32, "f32"),
}

_MOVES = {
    # Lanes 8i to 8i + 7 give the 16-byte rows of matrix i. Lane n gets word n of each, or of its transpose.
    "ldmatrix": Instruction(
        "d: out b32[count], row: shared, count: const, order: |.trans",
        "ldmatrix.sync.aligned.m8n8.x$count$order.shared.b16 $d, [$row];",
        since=75,
    ),
    "stmatrix": Instruction(
        "d: in b32[count], row: shared, count: const, order: |.trans",
        "stmatrix.sync.aligned.m8n8.x$count$order.shared.b16 [$row], $d;",
        since=90,
    ),
}

ROWS: dict[str, Instruction] = {
    **_MOVES,
    # The same, given a `shared_address`.
    **{
        f"{name}_at": replace(row, signature=row.signature.replace(": shared", ": b32"))
        for name, row in (
            _MOVES | {name: common.ROWS[name] for name in ("cp_async", "cp_async_padded")}
        ).items()
    },
    "shared_address": Instruction(
        "address: shared -> b32", "mov.b32 $result, $address;", orders_memory=False
    ),
    # The same value, which the C compiler cannot take apart.
    "opaque": Instruction("value: b32 -> b32", "mov.b32 $result, $value;", has_effect=False),
    # Each digit of `order` picks one of the eight bytes of `low` and `high`.
    "prmt": Instruction(
        "low: b32, high: b32, order: b32 -> b32", "prmt.b32 $result, $low, $high, $order;", has_effect=False
    ),
    "mul_f16x2": Instruction("a: b32, b: b32 -> b32", "mul.rn.f16x2 $result, $a, $b;", has_effect=False),
    **{f"mma_{kind}": _mma(*row, kind) for kind, row in _KINDS.items()},
    **{f"wgmma_{kind}": _wgmma(*row, kind, "b64") for kind, row in _KINDS.items()},
    **{f"wgmma_{kind}_registers": _wgmma(*row, kind, "in b32[4]") for kind, row in _KINDS.items()},
    "wgmma_fence": Instruction("", "wgmma.fence.sync.aligned;", since=90, specific=True),
    "wgmma_commit": Instruction("", "wgmma.commit_group.sync.aligned;", since=90, specific=True),
    # No instruction. They keep the C compiler from moving a use of the registers across a fence or a wait.
    "pin_f32": Instruction("d: inout f32[n], n: const", ""),
    "pin_b32": Instruction("d: inout b32[n], n: const", ""),
    # The first field of a matrix descriptor.
    "address_field": Instruction(
        "address: shared -> b32", "bfe.u32 $result, $address, 4, 14;", has_effect=False, orders_memory=False
    ),
    # The address itself. It asks for the tile to be laid out as descriptors say, and is gone once it is.
    "described": Instruction("address: generic -> b64", "mov.b64 $result, $address;", has_effect=False),
}
