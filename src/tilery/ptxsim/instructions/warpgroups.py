"""`wgmma`. Each of the four warps holds 16 rows of A and D, laid out as for `mma.sync`.

The product is made at once, but its registers and its shared memory stay in use until it is waited for.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

import numpy as np

from tilery.ptxsim.block import WARP, WARPGROUP, Active, Block, Instruction, Slot, Step, Undefined
from tilery.ptxsim.decoding import Decoder, Form
from tilery.ptxsim.faults import SimulationError, unsupported
from tilery.ptxsim.instructions.matrices import Product, accumulator, as_registers, operand
from tilery.ptxsim.memory import locate_addresses
from tilery.ptxsim.races import Engine
from tilery.ptxsim.regions import WINDOWS
from tilery.ptxsim.register_hazards import Warpgroup
from tilery.ptxsim.scalars import PRED, U32, U64, Array, Type
from tilery.ptxsim.tensor_maps import swizzle_addresses

_ROWS, _DEPTH_BYTES, _CHUNK_BYTES = 64, 32, 16
_SWIZZLES = (0, 128, 64, 32)
_ADVICE = "commit the wgmma's group and wait for it, before releasing its shared memory"


@functools.lru_cache(maxsize=512)
def _chunk_addresses(descriptor: int, rows: int, is_transposed: bool) -> Array:
    """Where a matrix's 16-byte chunks lie: by row and then along K, or if transposed by 8 rows and then K."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = _SWIZZLES[descriptor >> 62]
    pitch = width or _CHUNK_BYTES
    if is_transposed:
        across, k = np.arange(rows // 8)[:, None] * _CHUNK_BYTES, np.arange(16)
        next_rows, next_depth = (leading, stride) if width else (stride, leading)
        offsets = across % pitch + across // pitch * next_rows + k % 8 * pitch + k // 8 * next_depth
    else:
        row, half = np.arange(rows)[:, None], np.arange(2)
        offsets = row % 8 * pitch + row // 8 * stride + half * (_CHUNK_BYTES if width else leading)
    return WINDOWS["shared"] + swizzle_addresses(start + offsets.ravel(), width, descriptor >> 49 & 7)


def _uniform(warpgroup: Warpgroup, slot: Slot) -> int:
    block = warpgroup.block
    block.require_defined(slot, warpgroup.threads, "gives a wgmma")
    values = block.get(slot)[warpgroup.threads]
    if (values != values[0]).any():
        raise unsupported("the threads of a warpgroup give a wgmma different descriptors or scales")
    return int(values[0])


def _read_matrix(
    warpgroup: Warpgroup,
    instruction: Instruction,
    descriptor: Slot,
    type: Type,
    rows: int,
    is_transposed: bool,
    is_b: bool,
) -> tuple[Array, Array | None]:
    """A or the transpose of B, and its undefined bits. Each warp reads its own rows of A, and all of B."""
    block, leaders = warpgroup.block, warpgroup.threads[::WARP]
    addresses = _chunk_addresses(_uniform(warpgroup, descriptor), rows, is_transposed)
    count = len(addresses)
    if is_b:
        leaders = leaders[np.unique(block.ordering.views[leaders], return_index=True)[1]]
        addresses = np.tile(addresses, len(leaders))
    data, undefined = np.zeros((2, len(addresses), _CHUNK_BYTES), np.uint8)
    threads, engine = (
        leaders.repeat(len(addresses) // len(leaders)),
        Engine("a wgmma", _ADVICE, warpgroup.agent),
    )
    for piece in locate_addresses(block, instruction, "shared", threads, addresses, _CHUNK_BYTES):
        data[piece.chosen], bits = piece.through(engine).read()
        if bits is not None:
            undefined[piece.chosen] = bits

    def arrange(chunks: Array) -> Array:
        elements = chunks[:count].view(type.dtype)
        return (elements.reshape(-1, 16, 8).transpose(0, 2, 1) if is_transposed else elements).reshape(
            rows, -1
        )

    return arrange(data), arrange(undefined) if undefined.any() else None


def _warpgroups(block: Block, active: Active) -> list[Warpgroup]:
    warpgroups = Warpgroup.each(block, active)
    if len(active.threads) != WARPGROUP * len(warpgroups):
        raise SimulationError(
            f"deadlock: a wgmma instruction in block {block.index} lacks some of its warpgroup's 128 threads",
            kind="deadlock",
            hint="launch whole warpgroups, and let no thread exit before the instruction",
        )
    return warpgroups


def _shape(form: Form, type: Type) -> tuple[str, int]:
    shape = next((modifier for modifier in form.modifiers if modifier.startswith("m64")), "")
    match = re.fullmatch(rf"m64n(\d+)k{8 * _DEPTH_BYTES // type.bits}", shape)
    columns = int(match[1]) if match else 0
    if columns not in range(8, 257, 8) or (not type.precision and columns > 32 and columns % 16):
        raise form.refuse(f"there is no such shape for .{type.name}")
    return form.need(shape), columns


def _multiply(form: Form) -> Step:
    product, instruction = Product.decode(form), form.instruction
    shape, columns = _shape(form, product.a)
    d = [form.destination(U32, name) for name in form.vector(columns * product.d.bits // 64)]
    is_in_registers = bool(form.operands) and isinstance(form.operands[0], list)
    a = [form.source(U32, name) for name in form.vector(4)] if is_in_registers else []
    a_descriptor = None if a else form.source(U64)
    b_descriptor, accumulates = form.sources(U64, PRED)
    signs = [form.immediate() for _ in range(2)] if product.a.precision else [1, 1]
    flips = [form.immediate() for _ in range(1 if a else 2)] if product.a.bits == 16 else [0, 0]
    if not ({*signs} <= {1, -1} and {*flips} <= {0, 1}):
        raise form.refuse("a scale is 1 or -1, and a transposition 0 or 1")
    totals, inputs = [slot.number for slot in d], [slot.number for slot in a]
    form.program.matrix_registers.update(totals, inputs)

    def multiply(warpgroup: Warpgroup) -> tuple[Array, Array | None]:
        """The new registers, and their undefined bits."""
        block, own = warpgroup.block, slice(warpgroup.threads[0], warpgroup.threads[-1] + 1)
        c = d if _uniform(warpgroup, accumulates) else []

        def in_registers(read: Callable[[Slot], Array]) -> tuple[Array | None, Array]:
            x = operand([read(slot)[own] for slot in a], product.a, bands=2) if a else None
            if not c:
                return x, np.zeros((4, 16, columns), product.d.dtype)
            return x, accumulator([read(slot)[own] for slot in c], product.d)

        (x, z), x_bits = in_registers(block.get), None
        if a_descriptor:
            x, x_bits = _read_matrix(
                warpgroup, instruction, a_descriptor, product.a, _ROWS, bool(flips[0]), False
            )
        assert x is not None
        y, y_bits = _read_matrix(
            warpgroup, instruction, b_descriptor, product.b, columns, bool(flips[-1]), True
        )
        values = as_registers(product.values(x.reshape(4, 16, -1), y.T, z, signs[0] * signs[1]))
        if x_bits is None and y_bits is None and not block.any_undefined(a + c):
            return values, None
        held, z_bits = in_registers(block.undefined_bits)
        x_bits = held if a else x_bits
        x_bits, y_bits = (
            np.zeros_like(x) if x_bits is None else x_bits,
            np.zeros_like(y) if y_bits is None else y_bits,
        )
        return values, as_registers(product.undefined(x_bits.reshape(4, 16, -1), y_bits.T, z_bits))

    def step(block: Block, active: Active) -> None:
        values, undefined = np.zeros((2, len(d), block.width), np.uint32)
        for warpgroup in _warpgroups(block, active):
            warpgroup.begin(instruction.span, shape, totals, inputs)
            values[:, warpgroup.threads], bits = multiply(warpgroup)
            if bits is not None:
                undefined[:, warpgroup.threads] = bits
        is_spoilt = undefined.any()
        for slot, value, bits in zip(d, values, undefined, strict=True):
            block.put(slot, value, active, Undefined(bits, instruction.span) if is_spoilt else None)

    return step


def _wgmma(form: Form) -> Step:
    form.need_hopper(exactly=True)
    form.need("sync")
    form.need("aligned")
    form.instruction.members, form.instruction.is_for_warpgroup = form.constant(-1, U32), True
    act: Callable[[Warpgroup], None]
    match form.need("mma_async", "fence", "commit_group", "wait_group"):
        case "mma_async":
            return _multiply(form)
        case "wait_group":
            act = functools.partial(Warpgroup.wait, pending_groups=form.immediate())
        case action:
            act = Warpgroup.fence if action == "fence" else Warpgroup.commit

    def step(block: Block, active: Active) -> None:
        for warpgroup in _warpgroups(block, active):
            act(warpgroup)

    return step


DECODERS: dict[str, Decoder] = {"wgmma": _wgmma}
