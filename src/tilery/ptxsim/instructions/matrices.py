"""`ldmatrix`, `stmatrix` and `mma.sync`, with the fragment layouts of the PTX ISA.

Every fragment is made of tiles of 8 rows, one register each. Lane `l` holds row `l // 4` of a tile, and the
`l % 4`-th quarter of that row: one TF32, two halves or four bytes. A's registers go down its two bands of
8 rows first, and then along K. B is held as its transpose, so its registers go along K. In C and D a quarter
of a row is two elements, which fill two registers unless they are halves.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilery.ptxsim.block import WARP, Active, Block, Instruction, Slot, Step, Undefined, warp_bits
from tilery.ptxsim.decoding import Decoder, Form, all_or_none
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.instructions.transfers import gather
from tilery.ptxsim.memory import Piece, Pointer, locate
from tilery.ptxsim.scalars import U32, Array, Type, narrow, widen

_ROW_BYTES = 16
# For each type of A: the types that B may have, and those of the sum.
FAMILIES = {
    "f16": (["f16"], ["f16", "f32"]),
    "bf16": (["bf16"], ["f32"]),
    "tf32": (["tf32"], ["f32"]),
    **dict.fromkeys(["s8", "u8"], (["s8", "u8"], ["s32"])),
    **dict.fromkeys(["e4m3", "e5m2"], (["e4m3", "e5m2"], ["f16", "f32"])),
}


def _warp_wide(form: Form) -> None:
    form.need("sync")
    form.need("aligned")
    form.instruction.members = form.constant(-1, U32)


def _require_whole_warps(block: Block, active: Active) -> None:
    if len(active.threads) != active.warps * WARP:
        thread = (active.mask & (~warp_bits(active.mask) != 0)).argmax()
        raise SimulationError(
            f"{block.name_thread(thread)} runs a matrix instruction, but its warp lacks some of its 32 lanes",
            kind="deadlock",
            hint="launch whole warps, and let no lane exit before the instruction",
        )


def _tile_form(form: Form) -> tuple[int, bool]:
    """How many tiles, and whether they are transposed."""
    _warp_wide(form)
    form.need("m8n8")
    form.need("b16")
    return int(form.need("x1", "x2", "x4")[1]), bool(form.take("trans"))


def _rows(
    block: Block, active: Active, instruction: Instruction, pointer: Pointer, count: int
) -> list[Piece]:
    """Lane `8 * i + r` gives the address of row `r` of tile `i`."""
    _require_whole_warps(block, active)
    threads = active.threads[active.threads % WARP < 8 * count]
    pieces = list(locate(block, instruction, pointer, threads, _ROW_BYTES))
    if any(piece.region.space != "shared" or piece.home is not block for piece in pieces):
        raise SimulationError(
            f"{instruction.opcode} reaches only its block's shared memory", kind="out_of_bounds"
        )
    return pieces


def _store_matrix(form: Form) -> Step:
    form.need_hopper()
    (count, transposes), instruction = _tile_form(form), form.instruction
    pointer = form.pointer(form.space("shared"))
    sources = [form.source(U32, name) for name in form.vector(count)] * (4 // count)

    def collect(read: Callable[[Slot], Array]) -> Array:
        tiles = np.array(list(map(read, sources))).view(np.uint16).reshape(4, -1, 8, 8)
        rows = np.ascontiguousarray(tiles.transpose((1, 0, 3, 2) if transposes else (1, 0, 2, 3)))
        return rows.view(np.uint8).reshape(-1, _ROW_BYTES)

    def step(block: Block, active: Active) -> None:
        data, undefined = (
            collect(block.get),
            collect(block.undefined_bits) if block.any_undefined(sources) else None,
        )
        for piece in _rows(block, active, instruction, pointer, count):
            piece.write(data[piece.threads], None if undefined is None else undefined[piece.threads])

    return step


def _load_matrix(form: Form) -> Step:
    (count, transposes), instruction = _tile_form(form), form.instruction
    results = [form.destination(U32, name) for name in form.vector(count)]
    pointer = form.pointer(form.space("shared"))

    def distribute(rows: Array) -> Array:
        tiles = (
            rows.view(np.uint16).reshape(-1, 4, 8, 8).transpose((1, 0, 3, 2) if transposes else (1, 0, 2, 3))
        )
        return np.ascontiguousarray(tiles).view(np.uint32).reshape(4, -1)

    def step(block: Block, active: Active) -> None:
        data, undefined = gather(block, _rows(block, active, instruction, pointer, count), _ROW_BYTES)
        values, bits = distribute(data), None if undefined is None else distribute(undefined)
        for i, result in enumerate(results):
            block.put(
                result, values[i], active, None if bits is None else Undefined(bits[i], instruction.span)
            )

    return step


def operand(registers: list[Array], type: Type, bands: int) -> Array:
    """A, or B's transpose, for each warp."""
    tiles = (
        np.array(registers).view(type.dtype).reshape(len(registers) // bands, bands, -1, 8, 128 // type.bits)
    )
    return tiles.transpose(2, 1, 3, 0, 4).reshape(tiles.shape[2], 8 * bands, -1)


def accumulator(registers: list[Array], type: Type) -> Array:
    """C for each warp. Further registers hold further groups of 8 columns."""
    elements = np.array(registers).T.copy().view(type.dtype)
    groups = elements.shape[1] // 4
    return elements.reshape(-1, 8, 4, groups, 2, 2).transpose(0, 4, 1, 3, 2, 5).reshape(-1, 16, 8 * groups)


def as_registers(matrix: Array) -> Array:
    groups = matrix.shape[2] // 8
    elements = matrix.reshape(-1, 2, 8, groups, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(-1, 4 * groups)
    return elements.view(np.uint32).T.copy()


class Product(NamedTuple):
    """The arithmetic of `D = A @ B + C`, on bits."""

    d: Type
    a: Type
    b: Type
    saturates: bool

    @staticmethod
    def decode(form: Form) -> Product:
        d, a = form.type(["f16", "f32", "s32"]), form.type(FAMILIES)
        partners, totals = FAMILIES[a.name]
        if d.name not in totals:
            raise form.refuse(f"a product of .{a.name} has no sum of .{d.name}")
        return Product(d, a, form.type(partners), not a.precision and bool(form.take("satfinite")))

    def values(self, x: Array, y: Array, z: Array, sign: int = 1) -> Array:
        if self.d.precision:
            return narrow(sign * widen(x, self.a) @ widen(y, self.b) + widen(z, self.d), self.d)
        total = (x.astype(np.float64) @ y.astype(np.float64)).astype(np.int64) + z
        return np.asarray(np.clip(total, -(2**31), 2**31 - 1) if self.saturates else total).astype(np.int32)

    def undefined(self, x: Array, y: Array, z: Array) -> Array:
        spoilt = x.any(axis=-1, keepdims=True) | y.any(axis=-2, keepdims=True) | (z != 0)
        return all_or_none(spoilt).astype(self.d.dtype)


def _multiply(form: Form) -> Step:
    _warp_wide(form)
    if [form.need("row", "col"), form.need("row", "col")] != ["row", "col"]:
        raise form.refuse("A must be .row and B .col")
    product = Product.decode(form)
    d_type, a_type, b_type, _ = product
    if not form.take(d_type.name):
        raise form.refuse("C and D must have one type")
    depth = int(form.need(*(f"m16n8k{bits // a_type.bits}" for bits in (128, 256)))[6:])
    tiles, totals = depth * a_type.bits // 128, d_type.bits // 8
    results = [form.destination(U32, name) for name in form.vector(totals)]
    a, b, c = (
        [form.source(U32, name) for name in form.vector(count)] for count in (2 * tiles, tiles, totals)
    )

    def matrices(read: Callable[[Slot], Array]) -> tuple[Array, Array, Array]:
        return (
            operand(list(map(read, a)), a_type, bands=2),
            operand(list(map(read, b)), b_type, bands=1).transpose(0, 2, 1),
            accumulator(list(map(read, c)), d_type),
        )

    def step(block: Block, active: Active) -> None:
        _require_whole_warps(block, active)
        total = product.values(*matrices(block.get))
        spoilt: list[Undefined | None] = [None] * totals
        if undefined := block.any_undefined(a + b + c):
            bits = as_registers(product.undefined(*matrices(block.undefined_bits)))
            spoilt = [Undefined(row, undefined.origin) for row in bits]
        for result, value, undefined in zip(results, as_registers(total), spoilt, strict=True):
            block.put(result, value, active, undefined)

    return step


DECODERS: dict[str, Decoder] = {"ldmatrix": _load_matrix, "stmatrix": _store_matrix, "mma": _multiply}
