"""The tile language, imported as `T`. Its names follow TileLang's."""

from __future__ import annotations

from typing import Any as _Any

from tilery.dtypes import DType as dtype
from tilery.dtypes import (
    bfloat16,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int4,
    int8,
    int16,
    int32,
    int64,
    tfloat32,
    uint4,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tilery.dtypes import bool_ as bool
from tilery.ir import PrimFunc
from tilery.language import fp8 as fp8
from tilery.language import hints as _hints
from tilery.language import script_forms as ir
from tilery.language.allocation import (
    alloc_buffer,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
)
from tilery.language.allreduce import attr, comm_reducer, tvm_thread_allreduce
from tilery.language.annotations import (
    annotate_compile_flags,
    annotate_layout,
    annotate_pass_configs,
    annotate_safe_value,
)
from tilery.language.atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
)
from tilery.language.barriers import (
    alloc_barrier,
    block_rank_in_cluster,
    cluster_arrive,
    cluster_arrive_relaxed,
    cluster_sync,
    cluster_wait,
    cp_async_barrier_noinc,
    fence_proxy_async,
    mbarrier_arrive,
    mbarrier_arrive_expect_tx,
    mbarrier_expect_tx,
    mbarrier_wait_parity,
)
from tilery.language.debugging import device_assert
from tilery.language.debugging import print_ as print
from tilery.language.declarations import (
    FragmentBuffer,
    LocalBuffer,
    Ref,
    SharedBuffer,
    StridedTensor,
    Tensor,
    const,
    dynamic,
    empty,
    handle,
    let,
    ptr,
)
from tilery.language.elementwise import all_of, any_of, dp4a, transpose
from tilery.language.foreign import call_extern, call_pure_extern, import_source, make_tensor, match_buffer
from tilery.language.functions import (
    And,
    Cast,
    Not,
    Or,
    Select,
    acos,
    align_up,
    asin,
    atan,
    atan2,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    ceildiv,
    clamp,
    clz,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    exp10,
    extract_lane,
    floor,
    floordiv,
    floormod,
    fmod,
    if_then_else,
    index_to_coordinates,
    infinity,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    max_value,
    meta_var,
    min_value,
    nearbyint,
    popcount,
    rsqrt,
    shift_left,
    shift_right,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from tilery.language.functions import abs_ as abs
from tilery.language.functions import max_ as max
from tilery.language.functions import min_ as min
from tilery.language.functions import pow_ as pow
from tilery.language.functions import round_ as round
from tilery.language.hints import assume, evaluate, use_swizzle
from tilery.language.launch import (
    ClusterKernel,
    Kernel,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_block_extents,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_thread_extents,
    thread_binding,
)
from tilery.language.loops import (
    Parallel,
    Persistent,
    Pipelined,
    grid,
    loop_break,
    parallel,
    serial,
    unroll,
    vectorized,
)
from tilery.language.macros import macro
from tilery.language.missing import look_up as _look_up
from tilery.language.persistent import PersistentTileScheduler
from tilery.language.pointers import access_ptr, address_of, decl_buffer, reinterpret
from tilery.language.program import prim_func
from tilery.language.random import rng_init, rng_rand, rng_rand_float
from tilery.language.reducers import alloc_reducer, finalize_reducer, reducer_init, reducer_update
from tilery.language.reductions import (
    cummax,
    cumsum,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from tilery.language.roles import (
    dec_max_nreg,
    get_lane_idx,
    get_warp_group_idx,
    get_warp_idx,
    inc_max_nreg,
    named_barrier_arrive,
    set_max_nreg,
    shuffle_elect,
    sync_threads,
    sync_warp,
    ws,
)
from tilery.language.scalars import Scalar as PrimExpr
from tilery.language.script_forms import call
from tilery.language.thread_level.ptx import cuda, ptx
from tilery.language.thread_level.scopes import (
    cluster_id,
    cta_id,
    cta_id_in_cluster,
    device_entry,
    lane_id,
    thread_id,
    thread_id_in_wg,
    warp_id,
    warp_id_in_wg,
    warpgroup_id,
)
from tilery.language.tile_ops import GemmWarpPolicy, clear, copy, fill, gemm, im2col, wgmma_gemm
from tilery.language.transfers import (
    async_copy,
    copy_cluster,
    ptx_commit_group,
    ptx_cp_async,
    ptx_wait_group,
    tma_copy,
    tma_store_arrive,
    tma_store_wait,
    wait_wgmma,
)
from tilery.language.views import reshape, view
from tilery.language.warps import (
    activemask,
    all_sync,
    any_sync,
    ballot,
    ballot_sync,
    match_all_sync,
    match_any_sync,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    sync_grid,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
    tvm_warp_shuffle,
    tvm_warp_shuffle_down,
    tvm_warp_shuffle_up,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)
from tilery.layout import Fragment, Layout

# Other spellings.
float8_e4m3 = float8_e4m3fn
float, half, double = float32, float16, float64
int, short, long, uint = int32, int16, int64, uint32
Buffer, symbolic, cdiv, c2d_im2col = Tensor, dynamic, ceildiv, im2col
Serial, Unroll, Vectorized = serial, unroll, vectorized
alloc_cluster_barrier, barrier_arrive, barrier_wait = alloc_barrier, mbarrier_arrive, mbarrier_wait_parity
get_warp_idx_sync, sync_global = get_warp_idx, sync_grid

# The approximate forms may be exact.
__exp, __exp10, __log, __log2, __log10, __sin, __cos, __tan = exp, exp10, log, log2, log10, sin, cos, tan

annotate_l2_hit_ratio = annotate_min_blocks_per_sm = annotate_restrict_buffers = _hints.ignored
annotate_consumer_reg_alloc = annotate_producer_reg_dealloc = _hints.ignored
disable_warp_group_reg_alloc = no_set_max_nreg = _hints.ignored
pdl_sync = pdl_trigger = reads = writes = _hints.ignored

__all__ = [
    "And", "Buffer", "Cast", "ClusterKernel", "Fragment", "FragmentBuffer", "GemmWarpPolicy", "Kernel",
    "Layout", "LocalBuffer", "Not", "Or", "Parallel", "Persistent", "PersistentTileScheduler", "Pipelined",
    "PrimExpr", "PrimFunc", "Ref", "Select", "Serial", "SharedBuffer", "StridedTensor", "Tensor", "Unroll",
    "Vectorized", "__cos", "__exp", "__exp10", "__log", "__log2", "__log10", "__sin", "__tan", "abs",
    "access_ptr", "acos", "activemask", "address_of", "align_up", "all_of", "all_sync", "alloc_barrier",
    "alloc_buffer", "alloc_cluster_barrier", "alloc_fragment", "alloc_global", "alloc_local", "alloc_reducer",
    "alloc_shared", "alloc_var", "annotate_compile_flags", "annotate_consumer_reg_alloc",
    "annotate_l2_hit_ratio", "annotate_layout", "annotate_min_blocks_per_sm", "annotate_pass_configs",
    "annotate_producer_reg_dealloc", "annotate_restrict_buffers", "annotate_safe_value", "any_of", "any_sync",
    "asin", "assume", "async_copy", "atan", "atan2", "atomic_add", "atomic_addx2", "atomic_addx4",
    "atomic_load", "atomic_max", "atomic_min", "atomic_or", "atomic_store", "attr", "ballot", "ballot_sync",
    "barrier_arrive", "barrier_wait", "bfloat16", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor",
    "block_rank_in_cluster", "bool", "c2d_im2col", "call", "call_extern", "call_pure_extern", "cast", "cdiv",
    "ceil", "ceildiv", "clamp", "clear", "cluster_arrive", "cluster_arrive_relaxed", "cluster_id",
    "cluster_sync", "cluster_wait", "clz", "comm_reducer", "const", "copy", "copy_cluster", "copysign", "cos",
    "cosh", "cp_async_barrier_noinc", "cta_id", "cta_id_in_cluster", "cuda", "cummax", "cumsum",
    "dec_max_nreg", "decl_buffer", "device_assert", "device_entry", "disable_warp_group_reg_alloc", "double",
    "dp4a", "dtype", "dynamic", "empty", "erf", "evaluate", "exp", "exp2", "exp10", "extract_lane",
    "fence_proxy_async", "fill", "finalize_reducer", "float", "float4_e2m1fn", "float8_e4m3", "float8_e4m3fn",
    "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float16", "float32", "float64",
    "floor", "floordiv", "floormod", "fmod", "gemm", "get_block_binding", "get_block_bindings",
    "get_block_extent", "get_block_extents", "get_lane_idx", "get_thread_binding", "get_thread_bindings",
    "get_thread_extent", "get_thread_extents", "get_warp_group_idx", "get_warp_idx", "get_warp_idx_sync",
    "grid", "half", "handle", "if_then_else", "im2col", "import_source", "inc_max_nreg",
    "index_to_coordinates", "infinity", "int", "int4", "int8", "int16", "int32", "int64", "ir", "isfinite",
    "isinf", "isnan", "lane_id", "let", "log", "log1p", "log2", "log10", "long", "loop_break", "macro",
    "make_tensor", "match_all_sync", "match_any_sync", "match_buffer", "max", "max_value", "mbarrier_arrive",
    "mbarrier_arrive_expect_tx", "mbarrier_expect_tx", "mbarrier_wait_parity", "meta_var", "min", "min_value",
    "named_barrier_arrive", "nearbyint", "no_set_max_nreg", "parallel", "pdl_sync", "pdl_trigger", "popcount",
    "pow", "prim_func", "print", "ptr", "ptx", "ptx_commit_group", "ptx_cp_async", "ptx_wait_group", "reads",
    "reduce", "reduce_absmax", "reduce_abssum", "reduce_bitand", "reduce_bitor", "reduce_bitxor",
    "reduce_max", "reduce_min", "reduce_sum", "reducer_init", "reducer_update", "reinterpret", "reshape",
    "rng_init", "rng_rand", "rng_rand_float", "round", "rsqrt", "serial", "set_max_nreg", "shfl_down",
    "shfl_sync", "shfl_up", "shfl_xor", "shift_left", "shift_right", "short", "shuffle_elect", "sigmoid",
    "sin", "sinh", "sqrt", "symbolic", "sync_global", "sync_grid", "sync_threads", "sync_warp",
    "syncthreads_and", "syncthreads_count", "syncthreads_or", "tan", "tanh", "tfloat32", "thread_binding",
    "thread_id", "thread_id_in_wg", "tma_copy", "tma_store_arrive", "tma_store_wait", "transpose", "trunc",
    "truncdiv", "truncmod", "tvm_thread_allreduce", "tvm_warp_shuffle", "tvm_warp_shuffle_down",
    "tvm_warp_shuffle_up", "uint", "uint4", "uint8", "uint16", "uint32", "uint64", "unroll", "use_swizzle",
    "vectorized", "view", "wait_wgmma", "warp_id", "warp_id_in_wg", "warp_reduce_bitand", "warp_reduce_bitor",
    "warp_reduce_max", "warp_reduce_min", "warp_reduce_sum", "warpgroup_id", "wgmma_gemm", "writes", "ws",
]  # fmt: skip


def __getattr__(name: str) -> _Any:
    # In a class, Python spells `T.__exp` as `T._Class__exp`.
    unmangled = "__" + name.rpartition("__")[2]
    if name.startswith("_") and unmangled in __all__:
        return globals()[unmangled]
    if name.startswith("__") and name.endswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _look_up(name, __all__)


def __dir__() -> list[str]:
    return __all__
