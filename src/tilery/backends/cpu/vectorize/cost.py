"""A rough count of the instructions that code runs, for choosing between ways to vectorise it."""

from __future__ import annotations

from tilery import dtypes
from tilery.backends.cpu.vector_math import FUNCTIONS
from tilery.ir import AddressOf, BufferLoad, BufferStore, Call, Const, Expr, For, If, Node, Scope, Var, build
from tilery.ir.traversal import Tree, children

_UNKNOWN_TRIPS = 256
_ELEMENTARY_FUNCTION = 16
_LIBRARY_CALL = 40
_LIBRARY = frozenset(
    [
        "pow",
        "atan2",
        "fmod",
        "exp10",
        "log10",
        "log1p",
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
    ]
)
_ONE_LANE_AT_A_TIME = frozenset(
    ["floordiv", "floormod", "truncdiv", "truncmod", "popcount", "clz", "round_to_odd"]
)


def trip_count(loop: For) -> float:
    start, stop = build.as_int(loop.start), build.as_int(loop.stop)
    if start is not None and stop is not None:
        return max(stop - start, 0)
    return _UNKNOWN_TRIPS


def cost(tree: Tree, trips: dict[Var, float]) -> float:
    """`trips` says how often some loops run, whose bounds do not show it."""
    match tree:
        case Call("prefetch"):
            return 0
        case Var() | Const():
            return 0
        case For(var, _, _, body):
            return trips.get(var, trip_count(tree)) * (cost(body, trips) + 0.5)
        case If(condition, then_body, else_body):
            return cost(condition, trips) + 1 + max(cost(then_body, trips), cost(else_body, trips))
        case BufferLoad(buffer) | AddressOf(buffer):
            return buffer.scope is not Scope.VAR and not isinstance(tree, AddressOf)
        case BufferStore(buffer, _, value):
            return cost(value, trips) + (buffer.scope is not Scope.VAR)
    return _own_cost(tree) + sum(cost(child, trips) for child in children(tree))


def _own_cost(node: Node | tuple[Node, ...]) -> float:
    if not isinstance(node, Call):
        return isinstance(node, Expr)
    op, lanes = node.op, node.dtype.lanes
    if op in FUNCTIONS and node.dtype.element == dtypes.float32:
        return _ELEMENTARY_FUNCTION
    if op in FUNCTIONS or op in _LIBRARY:
        return (_LIBRARY_CALL + (lanes > 1)) * lanes
    if op in _ONE_LANE_AT_A_TIME:
        divisor = node.args[-1]
        return 1 if isinstance(divisor, Const) and int(divisor.value).bit_count() == 1 else 3 * lanes
    if op == "vector":
        return sum(not isinstance(arg, Const) for arg in node.args)
    if op.startswith("reduce_"):
        return 2 * (node.args[0].dtype.lanes.bit_length() - 1)
    return 4 if op.endswith("_masked") else 1
