"""TileLang's names that are not supported, and the errors for those and for misspelt ones."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NoReturn

from tilery.dtypes import DType
from tilery.errors import CompileError
from tilery.language.diagnostics import here, unsupported

# What to do instead, and the names or patterns that it goes for.
_UNSUPPORTED = {
    "use T.access_ptr": "tvm_access_ptr",
    "write the function as a @T.macro": "call_intrin CUDASourceCodeKernel",
    "use Python's own `if`, `else` and `while`": "If Then Else While",
    "use T.copy, T.gemm and T.Pipelined, and the compiler chooses the instructions": """
        create_list_of_mbarrier get_mbarrier tma_gather4* tma_scatter4 tma_load ptx_arrive_* ptx_ld* ptx_*mma*
        ptx_st* ptx_*barrier* warpgroup_* fence_barrier_init alloc_tmem alloc_descriptor alloc_*_desc
        tcgen05_* clc_* WS* gemm_sp* wgmma_gemm_sp mma_* *_blockscaled tvm_mfma*""",
    "write `with T.Kernel(...)`, or begin with T.device_entry()": """
        block sblock axis init launch_thread env_thread cta_id_in_pair""",
}
# What NumPy and Triton call it, and what it is called here.
_OUR_NAMES = {
    **dict.fromkeys(("dot", "matmul"), "gemm"),
    **dict.fromkeys(("load", "store"), "copy"),
    "arange": "Parallel",
    "maximum": "max",
    "minimum": "min",
    "program_id": "get_block_binding",
    "sum": "reduce_sum",
    "where": "if_then_else",
    "zeros": "clear",
}
_DTYPES = """
    float8_e3m4 float8_e4m3b11fnuz float6_e[23]m[23]fn float4_e2m1fn?* *int4x[0-9]*"""


class UnknownNameError(CompileError, AttributeError):
    """Also an AttributeError, so that `hasattr(T, name)` works."""


class UnsupportedDType(str):
    """Files list such dtypes among their options, so naming one is fine. Using it is refused."""

    def __call__(self, *values: object) -> NoReturn:
        raise unsupported(f"the dtype {self}", "use a scalar dtype such as T.float32 or T.int8")


def _is_among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def look_up(name: str, known: Collection[str]) -> DType | UnsupportedDType:
    """What `T.name` is, for a name that is not among the `known` ones."""
    if _is_among(name, _DTYPES):
        return UnsupportedDType(name)
    if _is_among(name, "*[0-9nuz]x[0-9]*"):
        with suppress(CompileError):
            return DType(name)
    for instead, patterns in _UNSUPPORTED.items():
        if _is_among(name, patterns):
            raise UnknownNameError(f"T.{name} is not supported", hint=instead, span=here())
    by_lower_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75) or [
        by_lower_case[each] for each in difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    ]
    guess = _OUR_NAMES.get(name) or next(iter(close), None)
    hint = f"did you mean T.{guess}?" if guess else "dir(T) lists the names that exist"
    raise UnknownNameError(f"T.{name} does not exist", hint=hint, span=here())
