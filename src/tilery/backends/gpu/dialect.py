"""The spellings of a GPU's language. A target is one `Dialect`, and a few overrides of `GpuPrinter`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilery.dtypes import FLOAT8, DType
from tilery.ir import Scope

# The operators that C's maths library has, by their names there.
MATH_NAMES = {
    **{name: name for name in "exp exp2 exp10 log log2 log10 log1p sqrt rsqrt erf pow fmod copysign".split()},  # noqa: SIM905
    **{name: name for name in "sin cos tan asin acos atan atan2 sinh cosh tanh floor ceil trunc".split()},  # noqa: SIM905
    "abs": "fabs",
    "round": "rint",
    "min": "fmin",
    "max": "fmax",
}

CPP_KEYWORDS = """
    and and_eq bitand bitor catch class compl concept const_cast consteval constinit co_await co_return
    co_yield decltype delete dynamic_cast explicit export friend mutable namespace new noexcept not not_eq
    operator or or_eq private protected public reinterpret_cast requires static_cast template this throw try
    typeid typename using virtual xor xor_eq std
"""

_NARROW_FLOATS = ("float16", "bfloat16", *FLOAT8)

# The names that OpenCL C and the languages after it give to types.
VECTOR_TYPE_NAMES = {
    **{
        DType(f"{sign}int{bits}"): sign + name
        for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long"))
        for sign in ("", "u")
    },
    **{DType(name): f"{name}_t" for name in _NARROW_FLOATS},
    DType("bool"): "bool",
    DType("float32"): "float",
}


def bit_typedefs(uint8: str, uint16: str) -> dict[str, str]:
    """The narrow floats, from the names of the integers that hold them."""
    holders = {8: uint8, 16: uint16}
    return {
        f"{name}_t": f"typedef {holders[DType(name).bits]} {name}_t; /* its bits: convert it to compute */"
        for name in _NARROW_FLOATS
    }


@dataclass(frozen=True)
class Dialect:
    """Operators are looked up by their operands' dtype in `functions`, then in `templates`.

    Besides those of the IR there are `to_DTYPE`, `as_DTYPE` (the same bits), `atomic_OP` (pointer, value)
    and `atomic_cas` (pointer, expected, desired), each of which gives what the cell held, and
    `atomic_load` (pointer). A dialect must
    have the maths library, `as_` between floats and unsigned integers, `popcount`, `clz` and `atomic_cas`
    of uint32. The rest have portable templates. Templates are those of `cfamily.helpers`, with `$A` for
    the address space of an atomic's cell.
    """

    name: str  # of the target, for messages
    type_names: Mapping[DType, str]  # narrow floats are unsigned integers, which hold their bits
    functions: Mapping[tuple[str, DType], str]  # the names of built-in functions
    templates: Mapping[tuple[str, DType], str]
    block_indices: tuple[str, str, str]
    thread_indices: tuple[str, str, str]
    # Formats of whole calls, by intrinsic: "sync_threads", and the shuffles where there are any.
    calls: Mapping[str, str]
    fence: str  # orders this thread's accesses to all memory, for the whole device
    move_types: Mapping[int, str]  # by size in bytes; each may alias any other type
    typedefs: Mapping[str, str] = field(default_factory=dict)  # the definition of a name, if it needs one
    address_spaces: Mapping[Scope, str] = field(default_factory=dict)  # of pointers, each ending in a space
    shared_qualifier: str = ""  # of an array in shared memory, ending in a space
    helper_qualifier: str = "static inline"
    restrict: str = "__restrict__"
    alignment: str = "__attribute__((aligned({})))"
    long_suffix: str = "ll"
    preamble: str = ""
    assumes_strict_aliasing: bool = False  # so that a view of another dtype must say that it may alias
    reserved: frozenset[str] = frozenset()  # besides C's keywords, and every name in these tables
    reserved_pattern: str = ""
