"""A rewriter from the root down, for passes that change how buffers are stored."""

from __future__ import annotations

from typing import Any

from tilery.errors import CompileError
from tilery.ir import Body, Copy, Launch, Node, Stmt
from tilery.ir.traversal import map_children
from tilery.passes.tile_loops import ElementOp, as_elements
from tilery.passes.variance import Variance


class StorageRewriter:
    """Subclasses override `rewrite`, and call `visit` on a node's parts."""

    _variance: Variance  # of the enclosing launch

    def rewrite(self, node: Any) -> Any:
        return map_children(node, self.visit)

    def visit(self, node: Node) -> Any:
        if isinstance(node, Launch):
            self._variance = Variance(node)
        try:
            return self.rewrite(node)
        except CompileError as error:
            if isinstance(node, Stmt):
                error.locate(node.span)
            raise

    def body(self, body: Body) -> Body:
        return map_children(body, self.visit)

    def by_element(self, op: ElementOp, reason: str) -> Body:
        """`op` as rewritten loops. `reason` names what keeps it from staying whole."""
        if isinstance(op, Copy) and not op.is_plain:
            raise CompileError(
                f"an asynchronous or remote copy of {reason} is not supported", hint="use T.copy"
            )
        return self.body(as_elements(op, self._variance))
