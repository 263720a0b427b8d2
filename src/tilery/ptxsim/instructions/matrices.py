"""`ldmatrix` and `mma.sync`, with the fragment layouts of the PTX ISA.

Every fragment is made of tiles of 8 rows, one register each. Lane `l` holds row `l // 4` of a tile, and the
`l % 4`-th quarter of that row: one TF32, two halves or four bytes. A's registers go down its two bands of
8 rows first, and then along K. B is held as its transpose, so its registers go along K. In C and D a quarter
of a row is two elements, which fill two registers unless they are halves.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilery.ptxsim.block import WARP, Active, Block, Slot, Step, Undefined, warp_bits
from tilery.ptxsim.decoding import Decoder, Form, all_or_none
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.instructions.transfers import gather
from tilery.ptxsim.memory import locate
from tilery.ptxsim.scalars import U32, Array, Type, narrow, widen

_ROW_BYTES = 16
_DEPTHS = {"f16": (8, 16), "bf16": (8, 16), "tf32": (4, 8), "s8": (16, 32), "u8": (16, 32)}
_TOTALS = {"f16": ["f16", "f32"], "bf16": ["f32"], "tf32": ["f32"], "s8": ["s32"], "u8": ["s32"]}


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


def _load_matrix(form: Form) -> Step:
    _warp_wide(form)
    form.need("m8n8")
    form.need("b16")
    count, transposes, instruction = int(form.need("x1", "x2", "x4")[1]), form.take("trans"), form.instruction
    results = [form.destination(U32, name) for name in form.vector(count)]
    pointer = form.pointer(form.space("shared"))

    def distribute(rows: Array) -> Array:
        tiles = (
            rows.view(np.uint16).reshape(-1, 4, 8, 8).transpose((1, 0, 3, 2) if transposes else (1, 0, 2, 3))
        )
        return np.ascontiguousarray(tiles).view(np.uint32).reshape(4, -1)

    def step(block: Block, active: Active) -> None:
        _require_whole_warps(block, active)
        # Lane `8 * i + r` gives the address of row `r` of tile `i`.
        threads = active.threads[active.threads % WARP < 8 * count]
        pieces = list(locate(block, instruction, pointer, threads, _ROW_BYTES))
        if any(piece.region.space != "shared" for piece in pieces):
            raise SimulationError("ldmatrix reads only shared memory", kind="out_of_bounds")
        data, undefined = gather(block, pieces, _ROW_BYTES)
        values, bits = distribute(data), None if undefined is None else distribute(undefined)
        for i, result in enumerate(results):
            block.put(
                result, values[i], active, None if bits is None else Undefined(bits[i], instruction.span)
            )

    return step


def _operand(registers: list[Array], type: Type, bands: int) -> Array:
    """A, or B's transpose, for each warp."""
    tiles = (
        np.array(registers).view(type.dtype).reshape(len(registers) // bands, bands, -1, 8, 128 // type.bits)
    )
    return tiles.transpose(2, 1, 3, 0, 4).reshape(tiles.shape[2], 8 * bands, -1)


def _accumulator(registers: list[Array], type: Type) -> Array:
    elements = np.stack(registers, axis=1).view(type.dtype)
    return elements.reshape(-1, 8, 4, 2, 2).transpose(0, 3, 1, 2, 4).reshape(-1, 16, 8)


def _registers(matrix: Array) -> Array:
    elements = matrix.reshape(-1, 2, 8, 4, 2).transpose(0, 2, 3, 1, 4).reshape(-1, 4)
    return elements.view(np.uint32).T.copy()


def _multiply(form: Form) -> Step:
    _warp_wide(form)
    if [form.need("row", "col"), form.need("row", "col")] != ["row", "col"]:
        raise form.refuse("A must be .row and B .col")
    d_type, a_type = form.type(["f16", "f32", "s32"]), form.type(_DEPTHS)
    b_type = form.type([a_type.name] if a_type.precision else ["s8", "u8"])
    if form.type(_TOTALS[a_type.name]) is not d_type:
        raise form.refuse("C and D must have one type")
    depth = int(form.need(*(f"m16n8k{k}" for k in _DEPTHS[a_type.name]))[6:])
    saturates = not a_type.precision and form.take("satfinite")
    tiles, totals = depth * a_type.bits // 128, d_type.bits // 8
    results = [form.destination(U32, name) for name in form.vector(totals)]
    a, b, c = (
        [form.source(U32, name) for name in form.vector(count)] for count in (2 * tiles, tiles, totals)
    )

    def matrices(read: Callable[[Slot], Array]) -> tuple[Array, Array, Array]:
        return (
            _operand(list(map(read, a)), a_type, bands=2),
            _operand(list(map(read, b)), b_type, bands=1).transpose(0, 2, 1),
            _accumulator(list(map(read, c)), d_type),
        )

    def step(block: Block, active: Active) -> None:
        _require_whole_warps(block, active)
        x, y, z = matrices(block.get)
        if d_type.precision:
            total = narrow(widen(x, a_type) @ widen(y, b_type) + widen(z, d_type), d_type)
        else:
            total = x.astype(np.int64) @ y.astype(np.int64) + z
            total = (np.clip(total, -(2**31), 2**31 - 1) if saturates else total).astype(np.int32)
        spoilt: list[Undefined | None] = [None] * totals
        if undefined := block.any_undefined(a + b + c):
            x, y, z = matrices(block.undefined_bits)
            bits = all_or_none(x.any(axis=2, keepdims=True) | y.any(axis=1, keepdims=True) | (z != 0))
            spoilt = [Undefined(row, undefined.origin) for row in _registers(bits.astype(d_type.dtype))]
        for result, value, undefined in zip(results, _registers(total), spoilt, strict=True):
            block.put(result, value, active, undefined)

    return step


DECODERS: dict[str, Decoder] = {"ldmatrix": _load_matrix, "mma": _multiply}
