"""The words that a user's name must not be in WGSL."""

from __future__ import annotations

from tilery.backends.cfamily.text import Names

_KEYWORDS = """
    alias break case const const_assert continue continuing default diagnostic discard else enable false fn
    for if let loop override requires return struct switch true var while
"""
_RESERVED = """
    NULL Self abstract active alignas alignof as asm asm_fragment async attribute auto await become
    binding_array cast catch class co_await co_return co_yield coherent column_major common compile
    compile_fragment concept const_cast consteval constexpr constinit crate debugger decltype delete demote
    demote_to_helper do dynamic_cast enum explicit export extends extern external fallthrough filter final
    finally friend from fxgroup get goto groupshared highp impl implements import inline instanceof interface
    layout lowp macro macro_rules match mediump meta mod module move mut mutable namespace new nil noexcept
    noinline nointerpolation non_coherent noncoherent noperspective null nullptr of operator package
    packoffset partition pass patch pixelfragment precise precision premerge priv protected pub public
    readonly ref regardless register reinterpret_cast require resource restrict self set shared sizeof smooth
    snorm static static_assert static_cast std subroutine super target template this thread_local throw trait
    try type typedef typeid typename typeof union unless unorm unsafe unsized use using varying virtual
    volatile wgsl where with writeonly yield
"""
# A declaration may hide these, but the generated code needs them.
_PREDECLARED = """
    abs array atomic atomicAdd atomicAnd atomicCompareExchangeWeak atomicExchange atomicLoad atomicMax
    atomicMin atomicOr atomicStore atomicXor bitcast bool ceil clamp countLeadingZeros countOneBits f16 f32
    f64 floor function i16 i32 i64 inverseSqrt max min private read read_write round select sqrt storage
    storageBarrier trunc u16 u32 u64 uniform unpack2x16float vec2 vec3 vec4 workgroup workgroupBarrier
    workgroupUniformLoad
"""
RESERVED = tuple(f"{_KEYWORDS} {_RESERVED} {_PREDECLARED}".split())


def entry_point(kernel_name: str) -> str:
    return Names(RESERVED).take(kernel_name)
