"""The helpers of a GPU's source: its dialect's own, and portable ones for all that it lacks."""

from __future__ import annotations

from tilery import dtypes
from tilery.backends.cfamily.helpers import Helpers
from tilery.backends.cfamily.scalar_helpers import combined, function, portable_template
from tilery.backends.gpu.dialect import Dialect
from tilery.backends.small_floats import Syntax
from tilery.dtypes import DType, is_narrow_float
from tilery.ir import Scope

_C = Syntax("const $<uint32> {} = {};", "{} ? {} : {}", "@as_uint32<float32>({})", "@as_float32<uint32>({})")

_ATOMIC_ON_WORD = """
    static inline $T @self($A$T* cell, $T value) {
        $U seen = @atomic_load<WORD>(($A$U*)cell), expected;
        $T old;
        do {
            expected = seen;
            old = FROM_BITS(seen);
            seen = @atomic_cas<WORD>(($A$U*)cell, expected, TO_BITS(COMBINED));
        } while (seen != expected);
        return old;
    }"""
_ATOMIC_IN_WORD = """
    /* Swaps the whole aligned word that holds the cell. The first try only reads it, unless it is 0. */
    static inline $T @self($A$T* cell, $T value) {
        const $<uint32> place = ($<uint32>)($<uint64>)cell & 3, mask = MASK << 8 * place;
        $A$<uint32>* word = ($A$<uint32>*)(($A$<uint8>*)cell - place);
        $<uint32> seen = 0, expected;
        $T old;
        do {
            expected = seen;
            old = ($T)((seen & mask) >> 8 * place);
            const $<uint32> next = ($U)(COMBINED);
            seen = @atomic_cas<uint32>(word, expected, (seen & ~mask) | next << 8 * place);
        } while (seen != expected);
        return old;
    }"""
# Rounding down and setting the lowest bit that is kept leaves at most 24 bits.
_INTEGER_TO_ODD = "return (float)(a < 0x1000000 && LOWER ? a : (a & ~0xff) | (a & 0xff ? 0x100 : 0));"
_LONG_TO_ODD = (
    "$T lost = 0;",
    "for ($T kept = a; !(kept < 0x1000000 && LOWER); kept >>= 1) lost = lost * 2 + 1;",
    "return (float)((a & ~lost) | (a & lost ? lost + 1 : 0));",
)


class GpuHelpers(Helpers):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__()
        self._dialect = dialect
        self._scope = Scope.GLOBAL  # of the cell of the atomic that is being defined

    def type_name(self, dtype: DType) -> str:
        return self.named_type(self._dialect.type_names[dtype])

    def named_type(self, name: str) -> str:
        if name in self._dialect.typedefs:
            self.types[name] = self._dialect.typedefs[name]
        return name

    def aliasing_type_name(self, dtype: DType) -> str:
        plain, name = self.type_name(dtype), f"{self.prefix}any_{dtype}"
        if not self._dialect.assumes_strict_aliasing:
            return plain
        self.types[name] = f"typedef {plain} __attribute__((may_alias)) {name};"
        return name

    def source(self) -> str:
        return super().source().replace("static inline", self._dialect.helper_qualifier)

    def name_of(self, op: str, dtype: DType) -> str:
        if not op.startswith("to_"):
            return super().name_of(op, dtype)
        if is_narrow_float(dtype):
            return f"{self.prefix}from_{dtype}"
        return self.prefix + (op if dtype == dtypes.float32 else f"{dtype}_{op}")

    def atomic(self, op: str, dtype: DType, scope: Scope) -> str:
        self._scope = scope
        return self.function(f"atomic_{op}", dtype)

    def function(self, op: str, dtype: DType) -> str:
        if (op, dtype) in self._dialect.functions:
            return self._dialect.functions[op, dtype]
        # With no overloading, each address space needs a helper of its own.
        if op.startswith("atomic_") and self._dialect.address_spaces:
            op = f"{self._scope}_{op}"
        return super().function(op, dtype)

    def template(self, op: str, dtype: DType) -> str:
        op = op.removeprefix(f"{self._scope}_")
        text = self._dialect.templates.get((op, dtype)) or self._portable(op, dtype)
        return text.replace("$A", self._dialect.address_spaces.get(self._scope, ""))

    def _portable(self, op: str, dtype: DType) -> str:
        if op == "atomic_load":
            return "static inline $T @self($A$T* cell) { return *($Avolatile $T*)cell; }"
        if op.startswith("atomic_") and op != "atomic_cas":
            return self._atomic_by_swapping(op.removeprefix("atomic_"), dtype)
        if op in ("popcount", "clz") and dtype != dtypes.uint32:
            return function(op, dtype, f"return {_bit_count(op, dtype)};")
        if op == "round_to_odd" and dtype.is_integer:
            name, lines = ("kept", _LONG_TO_ODD) if dtype.bits == 64 else ("a", (_INTEGER_TO_ODD,))
            lower = f" && {name} > -0x1000000" if dtype.kind == "int" else ""
            return function(op, dtype, *(line.replace(" && LOWER", lower) for line in lines))
        if op == "to_float32" and is_narrow_float(dtype):
            return function(op, dtype, *_C.widening(dtype, "a"))
        if op.startswith("to_") and is_narrow_float(DType(op[3:])):
            return function(op, dtype, *_C.narrowing(DType(op[3:]), "a"))
        text = portable_template(op, dtype)
        assert text is not None, f"the {self._dialect.name} dialect lacks {op} of {dtype}"
        return text

    def _atomic_by_swapping(self, op: str, dtype: DType) -> str:
        word = DType(f"uint{dtype.bits}")
        has_swap = ("atomic_cas", word) in {*self._dialect.functions, *self._dialect.templates}
        if not has_swap and dtype.bits < 32:
            text = _ATOMIC_IN_WORD.replace("MASK", f"{(1 << dtype.bits) - 1:#x}u")
        elif dtype.is_float and dtype.bits >= 32:
            text = _ATOMIC_ON_WORD.replace("FROM_BITS", f"@as_{dtype}<WORD>").replace("TO_BITS", "@as_WORD")
        else:
            text = _ATOMIC_ON_WORD.replace("FROM_BITS", "($T)").replace("TO_BITS", "($U)")
        return text.replace("WORD", word).replace("COMBINED", combined(op, dtype, "old", "value"))


def _bit_count(op: str, dtype: DType) -> str:
    low = f"@{op}<uint32>(($<uint32>){'($U)' * (dtype.bits < 32)}a)"
    if dtype.bits <= 32:
        return low if op == "popcount" or dtype.bits == 32 else f"{low} - {32 - dtype.bits}"
    high = f"@{op}<uint32>(($<uint32>)(a >> 32))"
    return f"{high} + {low}" if op == "popcount" else f"a >> 32 ? {high} : 32 + {low}"
