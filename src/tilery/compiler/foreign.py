"""Which targets can follow raw addresses and call a user's functions."""

from __future__ import annotations

from collections import Counter
from typing import Any

from tilery.backends.gpu.refusals import ADDRESS_CHECK, RefusalError
from tilery.errors import CompileError
from tilery.ir import Assert, Bind, Call, Evaluate, Launch, PointerType, PrimFunc, Stmt, Var, build
from tilery.ir.externs import extern_name
from tilery.ir.intrinsics import has_effect
from tilery.ir.traversal import rewrite, walk
from tilery.passes.variance import Variance

_CUDA = ("cuda", "cuda-sim")


def check_foreign(func: PrimFunc, kind: str) -> PrimFunc:
    """Refuse what the target lacks. On a GPU, test an address for the alignment that wide accesses assume.

    Before:  A = T.make_tensor(P[b], (64,)); unused = T.call_extern("int32", "f")
    After:   assert P[b] % 16 == 0; A = T.make_tensor(P[b], (64,)); T.call_extern("void", "f")
    """
    if not any(
        isinstance(n, Call) and (extern_name(n.op) or isinstance(n.type, PointerType)) for n in walk(func)
    ):
        return func
    uses = Counter(node for node in walk(func) if isinstance(node, Var))

    def in_launch(launch: Any) -> Any:
        if not isinstance(launch, Launch):
            return launch
        variance = Variance(launch)

        def rule(node: Any) -> Any:
            match node:
                case Call(op) if extern_name(op) and kind not in _CUDA:
                    hint = 'compile for "cuda" or "cuda-sim", or write the function as a @T.macro'
                    raise RefusalError("T.call_extern", kind, hint=hint, span=node.span)
                # Callers often name a dtype for a function that returns nothing.
                case Bind(var, Call(op) as call) if extern_name(op) and has_effect(call) and uses[var] == 1:
                    return Evaluate(call, span=node.span)
                case Bind(_, Call(type=PointerType())) if not launch.thread_level:
                    return _checked_address(node, kind, variance)
            return node

        return rewrite(launch, rule)

    return rewrite(func, in_launch)


def _checked_address(bind: Bind, kind: str, variance: Variance) -> tuple[Stmt, ...]:
    name, span = bind.var.name, bind.span
    if kind not in ("interpreter", "cpu", "hip", *_CUDA):
        hint = "pass the tensors as parameters, or as parts of one tensor"
        raise RefusalError("tensors of addresses", kind, hint=hint, span=span)
    if variance.varies(bind.value):
        hint = "make one tensor for the whole block, and index it per thread"
        raise CompileError(f"the address of {name} differs between threads", hint=hint, span=span)
    if kind in ("interpreter", "cpu"):
        return (bind,)
    assert isinstance(bind.value, Call)
    is_aligned = build.call("eq", build.call("bit_and", bind.value.args[0], 15), 0)
    return Assert(is_aligned, f"{name} {ADDRESS_CHECK}", span=span), bind
