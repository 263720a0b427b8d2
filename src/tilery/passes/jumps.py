"""`break` and `continue` as flags, for a loop whose threads must stay together."""

from __future__ import annotations

from tilery.ir import Body, Buffer, BufferLoad, BufferStore, Continue, If, build
from tilery.passes.simplify import escaping_jumps


def jumps_to_flags(body: Body, alive: Buffer, going: Buffer) -> Body:
    """Clear `going` for a `continue`, and `alive` as well for a `break`; skip the rest without `going`."""
    for position, node in enumerate(body):
        if not escaping_jumps(node):
            continue
        if isinstance(node, If):
            branches = (jumps_to_flags(branch, alive, going) for branch in (node.then_body, node.else_body))
            rest = jumps_to_flags(body[position + 1 :], alive, going)
            skipped = (If(BufferLoad(going, ()), rest, span=node.span),) if rest else ()
            return (*body[:position], If(node.condition, *branches, span=node.span), *skipped)
        flags = (going,) if isinstance(node, Continue) else (going, alive)
        return (*body[:position], *(BufferStore(flag, (), build.FALSE, span=node.span) for flag in flags))
    return body
