"""Normal forms of a loop nest. They are nodes, so the IR's traversals work on them."""

from __future__ import annotations

from collections.abc import Iterable

from tilery.arith import Analyzer
from tilery.ir import Bind, BufferStore, Call, Const, Expr, Node, Var, build
from tilery.ir.intrinsics import identity
from tilery.ir.nodes import _node
from tilery.ir.traversal import Tree, free_vars, walk

ZERO = build.index(0)

# Too slow to compute twice.
_COSTLY = frozenset(
    "div pow atan2 fmod exp exp2 exp10 log log2 log10 log1p sqrt rsqrt erf sigmoid "  # noqa: SIM905
    "sin cos tan asin acos atan sinh cosh tanh".split()
)


@_node
class Axis(Node):
    """A loop from 0. Its extent is not negative, and is known before any loop starts."""

    var: Var
    extent: Expr

    @property
    def size(self) -> int | None:
        return build.as_int(self.extent)


Axes = tuple[Axis, ...]


@_node
class Fold(Node):
    """Bind `var` to `term`, combined by `op` in any order over the points of `axes` where `mask` holds."""

    var: Var
    op: str
    axes: Axes
    term: Expr
    mask: Expr = build.TRUE

    @property
    def neutral(self) -> Const:
        return build.const(identity(self.op, self.var.dtype), self.var.dtype)

    @property
    def masked_term(self) -> Expr:
        return build.select(self.mask, self.term, self.neutral)


@_node
class Stage(Node):
    """One store at each point of `axes` where `guard` holds. Its value may use the result of `fold`."""

    axes: Axes
    guard: Expr
    store: BufferStore
    fold: Fold | None = None


@_node
class Fused(Node):
    """The work of one kernel. Each point of `axes` is independent: it takes `steps`, then makes `stores`.

    A store may have further axes of its own. Every load sees memory as it was before the kernel, and
    a buffer that is written is only ever accessed at the indices of its store.
    """

    axes: Axes
    steps: tuple[Bind | Fold, ...]
    stores: tuple[Stage, ...]

    @property
    def folds(self) -> list[Fold]:
        return [step for step in self.steps if isinstance(step, Fold)]


def vars_of(axes: Iterable[Axis]) -> set[Var]:
    return {axis.var for axis in axes}


def uses(tree: Tree, axes: Iterable[Axis]) -> bool:
    return not vars_of(axes).isdisjoint(free_vars(tree))


def within(axes: Iterable[Axis], known: Analyzer) -> Analyzer:
    for axis in axes:
        known = known.in_loop(axis.var, ZERO, axis.extent)
    return known


def count_nodes(tree: Tree) -> int:
    return sum(1 for _ in walk(tree))


def is_costly(tree: Tree) -> bool:
    return any(isinstance(node, Call) and node.op in _COSTLY for node in walk(tree))
