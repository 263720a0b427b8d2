"""Turns each statement into a closure, once. A decoder must use every modifier and operand."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilery.ptxsim.block import WARP, Active, Block, Instruction, Launch, Slot, Step, Undefined, coordinates
from tilery.ptxsim.faults import SimulationError, unsupported
from tilery.ptxsim.memory import Pointer
from tilery.ptxsim.parser import Address, Entry, Operand, Register, Statement, Variable, integer
from tilery.ptxsim.regions import WINDOWS, AddressSpace, Region
from tilery.ptxsim.scalars import F32, F64, PRED, TYPES, U32, U64, Array, Type, narrow, widen

Decoder: TypeAlias = Callable[["Form"], Step | None]
Spread: TypeAlias = Callable[[list[Array], list[Array]], Any]
"""From an instruction's inputs and their undefined bits to the undefined bits of its results."""


@functools.lru_cache(maxsize=4096)
def _filled(width: int, dtype: np.dtype[Any], value: int) -> Array:
    return np.full(width, value % 2**64, np.uint64).astype(dtype)


@functools.lru_cache(maxsize=4096)
def literal(text: str, type: Type) -> int | None:
    """The bits of a number, as an operand of `type`."""
    if re.fullmatch(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", text):
        bits, written = int(text[2:], 16), F32 if text[1] in "fF" else F64
        if written.bits == type.bits:
            return bits
        value = widen(np.array([bits], written.dtype), written)
    elif (number := integer(text)) is not None:
        if type.precision and number:
            return None
        return int(number != 0) if type is PRED else number % (1 << type.bits)
    elif re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", text):
        value = np.array([float(text)])
    else:
        return None
    return int(narrow(value, type)[0]) if type in (F32, F64) else None


def _guesses(statements: Sequence[Statement]) -> set[Register]:
    """The registers that a compare-and-swap compares memory with, and those that are moved into them."""

    def register(statement: Statement, position: int) -> object:
        name = statement.operands[position] if position < len(statement.operands) else None
        return statement.scope.find(name) if isinstance(name, str) else None

    found = {register(swap, 2) for swap in statements if "cas" in swap.spelling.split(".")}
    if not found:
        return set()
    moves = [
        (register(move, 0), register(move, 1)) for move in statements if move.spelling.startswith("mov.")
    ]
    while (
        more := {source for result, source in moves if isinstance(result, Register) and result in found}
        - found
    ):
        found |= more
    return {guess for guess in found if isinstance(guess, Register)}


def _vectors(**vectors: Sequence[Any]) -> dict[str, Any]:
    return {f"%{name}.{'xyz'[i]}": vector[i] for name, vector in vectors.items() for i in range(3)}


class Program:
    """A kernel decoded for one launch. Constants and special registers are registers that start out set."""

    def __init__(self, launch: Launch, memory: AddressSpace, dynamic_shared: Region, entry: Entry) -> None:
        self.launch, self.memory, self.dynamic_shared = launch, memory, dynamic_shared
        self.architecture = entry.architecture
        self.length = len(entry.statements)
        self.guesses = _guesses(entry.statements)
        self.width = -(-math.prod(launch.block) // WARP) * WARP
        self.instructions: list[Instruction] = []
        self.values: list[Array] = []
        self.undefined: dict[int, Undefined] = {}
        self.slots: dict[object, int] = {}
        self.variables: dict[Variable, Region] = {}
        self.matrix_registers: set[int] = set()
        """The registers that a `wgmma` names."""
        self.moves: list[Instruction] = []
        """The instructions that only rename, pack or unpack registers."""
        thread = np.arange(self.width)
        bit = 1 << thread % WARP
        self.specials: dict[str, Any] = {
            "%laneid": thread % WARP,
            "%warpid": thread // WARP,
            "WARP_SZ": WARP,
            "%dynamic_smem_size": dynamic_shared.size_bytes,
            "%cluster_nctarank": math.prod(launch.cluster),
            "%is_explicit_cluster": entry.needs_cluster or launch.cluster != (1, 1, 1),
            "%globaltimer": 0,  # No time passes here. CUDA's barriers read it to choose how long to sleep.
            "%lanemask_eq": bit,
            "%lanemask_lt": bit - 1,
            "%lanemask_le": 2 * bit - 1,
            "%lanemask_gt": -2 * bit,
            "%lanemask_ge": -bit,
        }
        clusters = [blocks // size for blocks, size in zip(launch.grid, launch.cluster, strict=True)]
        self.specials |= _vectors(
            tid=coordinates(thread, launch.block), ntid=launch.block, nctaid=launch.grid
        )
        self.specials |= _vectors(nclusterid=clusters, cluster_nctaid=launch.cluster)
        self.specials |= self.block_specials((0, 0, 0))

    def block_specials(self, place: Sequence[int]) -> dict[str, Any]:
        """The special registers that depend on a block's place in the grid."""
        outer, inner = zip(*map(divmod, place, self.launch.cluster), strict=True)
        rank = np.ravel_multi_index(inner, self.launch.cluster, order="F")
        return _vectors(ctaid=place, clusterid=outer, cluster_ctaid=inner) | {"%cluster_ctarank": rank}

    def initial_values(self, place: Sequence[int]) -> list[Array]:
        values = list(self.values)
        for name, value in self.block_specials(place).items():
            if name in self.slots:
                values[self.slots[name]] = _filled(self.width, U32.dtype, int(value))
        return values

    def slot(self, key: object, type: Type, value: Any = None) -> int:
        if (number := self.slots.get(key)) is None:
            self.slots[key] = number = len(self.values)
            if isinstance(value, np.ndarray):
                self.values.append(value.astype(type.unsigned))
            else:
                self.values.append(_filled(self.width, type.unsigned, int(value or 0)))
            if value is None:
                self.undefined[number] = Undefined(_filled(self.width, type.unsigned, -1), None)
        return number

    def region(self, variable: Variable) -> Region:
        if variable.space == "shared" and not variable.size_bytes:
            return self.dynamic_shared
        if variable not in self.variables:
            data = None
            if variable.space in ("global", "const"):
                initial = [literal(text, variable.type) for text in variable.initial]
                if None in initial:
                    raise unsupported(f"the initial value of {variable.name} is not made of numbers")
                data = np.zeros(variable.size_bytes, np.uint8)
                data.view(variable.type.unsigned)[: len(initial)] = np.array(initial, variable.type.unsigned)
                data.flags.writeable = variable.space == "global"
            name = f"{variable.space} variable {variable.name}"
            self.variables[variable] = self.memory.allocate(name, variable.space, variable.size_bytes, data)
        return self.variables[variable]

    def decode(self, statement: Statement, decoders: dict[str, Decoder]) -> None:
        form = Form(self, statement)
        try:
            if form.opcode not in decoders:
                raise form.refuse("the instruction is unknown")
            form.instruction.step = decoders[form.opcode](form)
            if form.modifiers:
                raise form.refuse(f"the modifier .{form.modifiers[0]} is not understood")
            if form.operands:
                raise form.refuse("it has too many operands")
            if statement.guard:
                form.instruction.guard = form.source(PRED, statement.guard.removeprefix("!"))
                form.instruction.guard_is_negated = statement.guard.startswith("!")
        except SimulationError as error:
            error.locate(statement.span)
            raise
        self.instructions.append(form.instruction)


class Form:
    """A statement being decoded. Modifiers are taken in any order, and operands from the left."""

    def __init__(self, program: Program, statement: Statement) -> None:
        self.program, self.statement = program, statement
        self.opcode, *self.modifiers = statement.spelling.split(".")
        self.operands = list(statement.operands)
        self.instruction = Instruction(self.opcode, statement.span)

    def refuse(self, reason: str) -> SimulationError:
        return unsupported(f"{self.statement.spelling} is not supported: {reason}")

    def need_hopper(self, exactly: bool = False) -> None:
        declared = self.program.architecture
        if declared != "sm_90a" and (exactly or int(re.sub(r"\D", "", declared) or 0) < 90):
            raise self.refuse(f"it needs {'sm_90a' if exactly else 'sm_90'}, and the PTX is for {declared}")

    def take(self, *choices: str) -> str | None:
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *choices: str) -> str:
        if found := self.take(*choices):
            return found
        raise self.refuse(f"it needs one of {', '.join(f'.{choice}' for choice in choices)}")

    def type(self, choices: Collection[str] = TYPES) -> Type:
        return TYPES[self.need(*choices)]

    def has(self, choices: Collection[str]) -> bool:
        return any(modifier in choices for modifier in self.modifiers)

    def operand(self) -> Operand:
        if not self.operands:
            raise self.refuse("it has too few operands")
        return self.operands.pop(0)

    def vector(self, *lengths: int) -> list[str]:
        operand = self.operand()
        names = [operand] if isinstance(operand, str) else operand
        if isinstance(names, Address) or len(names) not in lengths:
            raise self.refuse(f"an operand needs {' or '.join(map(str, lengths))} elements")
        return names

    def immediate(self) -> int:
        if (value := integer(self.vector(1)[0])) is None:
            raise self.refuse("an operand must be a constant")
        return value

    def constant(self, value: int, type: Type) -> Slot:
        bits = value % (1 << type.bits)
        return Slot(self.program.slot((bits, type.bits), type, bits), type)

    def destination(self, type: Type, name: str | None = None) -> Slot:
        slot = self._register(type, name or self.vector(1)[0])
        self.instruction.results.add(slot.number)
        return slot

    def _register(self, type: Type, name: str) -> Slot:
        register = Register(type) if name == "_" else self.statement.scope.find(name)
        if not isinstance(register, Register):
            raise self.refuse(f"{name} is not a declared register, or a value that fits here")
        may_be_wider = self.opcode in ("ld", "ldu", "st", "cvt") and type is not PRED
        if register.type.bits < type.bits or (register.type.bits > type.bits and not may_be_wider):
            raise self.refuse(f"{name} is a .{register.type.name}, where a .{type.name} is needed")
        self.instruction.registers.add(number := self.program.slot(register, register.type))
        return Slot(number, type)

    def source(self, type: Type, name: str | None = None) -> Slot:
        operand = name or self.operand()
        if isinstance(operand, list):
            if len(operand) != 1:
                raise self.refuse("a vector stands where a scalar is needed")
            operand = operand[0]
        name, offset = (operand, 0) if isinstance(operand, str) else operand[:2]
        if isinstance(variable := self.statement.scope.find(name), Variable):
            return self.constant(self.program.region(variable).base - WINDOWS[variable.space] + offset, type)
        if isinstance(operand, Address):
            raise self.refuse("an address stands where a value is needed")
        if name in self.program.specials:
            return Slot(self.program.slot(name, U32, self.program.specials[name]), type)
        bits = None if name[0] == "%" else literal(name, type)
        return self._register(type, name) if bits is None else self.constant(bits, type)

    def sources(self, *types: Type) -> list[Slot]:
        return [self.source(type) for type in types]

    def predicate(self) -> tuple[Slot, bool]:
        """A predicate, and whether it is negated."""
        name = self.vector(1)[0]
        return self.source(PRED, name.removeprefix("!")), name.startswith("!")

    def space(self, *choices: str) -> str | None:
        """The state space, if one is named. "shared::cluster" is the shared memory of any block."""
        found = self.take(*choices, *(["shared::cta", "shared::cluster"] if "shared" in choices else []))
        if found == "shared::cluster":
            self.need_hopper()
        return found and found.removesuffix("::cta")

    def pointer(self, space: str | None) -> Pointer:
        if not isinstance(operand := self.operand(), Address) or operand.coordinates:
            raise self.refuse("an operand must be an address in brackets")
        named = self.statement.scope.find(operand.base)
        type = TYPES[f"u{max(named.type.bits, 32)}"] if isinstance(named, Register) else U64
        if isinstance(named, Variable):
            space = named.space if space in (None, "param") else space
        return Pointer(self.source(type, operand.base), operand.offset, space)


def compute(
    function: Callable[..., Any],
    results: Sequence[Slot],
    sources: Sequence[Slot],
    spread: Spread | None = None,
) -> Step:
    """A step that applies `function`. With no `spread`, one undefined input bit spoils the whole result."""

    def listed(value: Any) -> Any:
        return [value] if isinstance(value, np.ndarray) else value

    def step(block: Block, active: Active) -> None:
        inputs = [block.get(source) for source in sources]
        values = listed(function(*inputs))
        if not (undefined := block.any_undefined(sources)):
            for result, value in zip(results, values, strict=False):
                block.put(result, value, active)
            return
        masks = [block.undefined_bits(source) for source in sources]
        spoilt = listed(spread(inputs, masks)) if spread else [all_or_none(*masks)] * len(results)
        for result, value, bits in zip(results, values, spoilt, strict=False):
            block.put(result, value, active, Undefined(bits, undefined.origin))

    return step


def all_or_none(*masks: Array) -> Array:
    """Every bit set for the threads where any of `masks` has one."""
    spoilt: Array = np.any([mask != 0 for mask in masks], axis=0)
    return -spoilt.astype(np.int64)


def moving(function: Callable[..., Any], data_count: int) -> Spread:
    """For a `function` that moves the bits of its first `data_count` inputs, as the rest direct."""

    def spread(inputs: list[Array], masks: list[Array]) -> Any:
        moved = function(*masks[:data_count], *inputs[data_count:])
        if len(masks) == data_count:
            return moved
        return moved | all_or_none(*masks[data_count:]).astype(moved.dtype)

    return spread
