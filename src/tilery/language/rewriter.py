"""Rewrites a function so that its assignments and control flow go through an `Activation`.

The user's names stay Python locals, and every node keeps its line, so closures, tracebacks and
debuggers work as usual. With `t` for the activation:

    x = e           x = t.assign(t.target("x"), e)
    f(x[i])         f(t.whole(t.fetch(t.item(x, i))))
    if c: A         b = t.branch(c)
    else: B         if b.enters_then(): A
                    if b.enters_else(): <refresh>; B
                    b.close(); <refresh>
    for i in r: A   loop = t.loop(r, "i")
                    for item in loop: i = t.name("i", item); A
                    <refresh>

`<refresh>` is `if t.is_stale("x"): x = t.value_of("x")` for each name that the statement assigns. It
takes back what one arm bound before the other is traced, and marks what must not be read afterwards.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar

from tilery.language.source import (
    POSTPONED,
    Definition,
    annotation_tree,
    definition_of,
    nested_code,
    note_rewritten,
    own_nodes,
)

# The keyword parameter that brings the activation.
ACTIVATION = "__tilery__"
# Built-in functions that get a meaning on run-time values.
OVERLOADED = frozenset({"range", "min", "max", "int", "float", "bool", "any", "all"})

# The names in the target of an assignment, with its nesting.
Pattern = str | tuple["Pattern", ...]

_Node = TypeVar("_Node", bound=ast.AST)
_IN_PLACE = {
    **{ast.Add: "iadd", ast.Sub: "isub", ast.Mult: "imul", ast.MatMult: "imatmul", ast.Div: "itruediv"},
    **{ast.FloorDiv: "ifloordiv", ast.Mod: "imod", ast.Pow: "ipow", ast.LShift: "ilshift"},
    **{ast.RShift: "irshift", ast.BitAnd: "iand", ast.BitOr: "ior", ast.BitXor: "ixor"},
}


def rewrite(function: FunctionType, annotation_scope: dict[str, Any]) -> FunctionType:
    """A twin of `function`, with the same globals and closure, that takes an activation by keyword."""
    original = function.__code__
    cells = {name: CellType(value) for name, value in annotation_scope.items()}
    cells.update(zip(original.co_freevars, function.__closure__ or (), strict=True))
    own_names = original.co_varnames + original.co_cellvars + original.co_freevars
    flags = original.co_flags & POSTPONED
    code = _compile(definition_of(function), original.co_filename, flags, own_names, tuple(sorted(cells)))
    closure = tuple(cells[name] for name in code.co_freevars)
    twin = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


@lru_cache(maxsize=1024)
def _compile(
    definition: Definition, file: str, flags: int, own_names: tuple[str, ...], free_names: tuple[str, ...]
) -> CodeType:
    tree = _copied(definition.tree)
    tree.body = _Rewriter(tree, own_names, definition.class_name).block(tree.body)
    tree.decorator_list, tree.args.defaults = [], []
    tree.args.kwonlyargs.append(_at(ast.arg(ACTIVATION), tree))
    tree.args.kw_defaults = [None] * len(tree.args.kwonlyargs)
    # The definition is never run: these enclosing scopes only decide how its names are compiled.
    # It takes another name there, so that a call of its own name still means what it did.
    name, tree.name = tree.name, ACTIVATION
    holder: Any = ast.parse(f"def enclosing({', '.join(free_names)}):\n class Holder: pass")
    (enclosing,) = holder.body
    if definition.class_name:
        enclosing.body[0].name = "_" + definition.class_name  # Mangles alike, and hides no name.
        enclosing = enclosing.body[0]
    enclosing.body = [tree]
    code: CodeType = compile(holder, file, "exec", flags, dont_inherit=True)
    codes = [code]
    while (code := codes.pop()).co_name != ACTIVATION:
        codes += nested_code(code)
    note_rewritten(code, definition)
    return code.replace(co_name=name, co_qualname=name)


def _copied(value: Any) -> Any:
    """As `copy.deepcopy` would give, in a fifth of the time."""
    if type(value) is list:
        return [_copied(item) for item in value]
    if not isinstance(value, ast.AST):
        return value
    twin = ast.AST.__new__(type(value))
    twin.__dict__.update({name: _copied(part) for name, part in vars(value).items()})
    return twin


def _at(node: _Node, origin: Any) -> _Node:
    """Place a new node, and its new parts, on the first line of `origin`."""
    pending: list[Any] = [node]
    while pending:
        part = pending.pop()
        if "lineno" in part._attributes:
            if hasattr(part, "lineno"):
                continue
            part.lineno = part.end_lineno = origin.lineno
            part.col_offset = origin.col_offset
            part.end_col_offset = (
                origin.end_col_offset if origin.end_lineno == origin.lineno else part.col_offset
            )
        pending += ast.iter_child_nodes(part)
    return node


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _set(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _method(owner: str, name: str, *args: Any) -> ast.Call:
    arguments = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Attribute(_load(owner), name, ast.Load()), arguments, [])


def _hook(name: str, *args: Any) -> ast.Call:
    return _method(ACTIVATION, name, *args)


def _deferred(value: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.Lambda(
        ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, []), value
    )


def _pattern(target: ast.expr | None) -> Pattern:
    if isinstance(target, ast.Tuple | ast.List) and not any(isinstance(e, ast.Starred) for e in target.elts):
        return tuple(map(_pattern, target.elts))
    return target.id if isinstance(target, ast.Name) else ""


def _compared(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    """Python lets no operand give `in` or `is` a run-time result."""
    if not isinstance(op, ast.In | ast.NotIn | ast.Is | ast.IsNot):
        return ast.Compare(left, [op], [right])
    test = _hook("is_in" if isinstance(op, ast.In | ast.NotIn) else "is_identical", left, right)
    return _hook("negate", test) if isinstance(op, ast.NotIn | ast.IsNot) else test


def _assigns_a_name(parts: Iterable[ast.expr]) -> bool:
    """Such an expression cannot move into a lambda, so it stays plain Python."""
    return any(isinstance(node, ast.NamedExpr) for part in parts for node in ast.walk(part))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef, own_names: Sequence[str], class_name: str | None) -> None:
        self.own_names = frozenset(own_names) - {"__class__"}
        self.class_name = class_name
        self.parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        nodes = list(own_nodes(function.body))
        self.nonlocals = {name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names}
        self.globals = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        bound = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
        bound |= {node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
        self.inner_names = bound - self.nonlocals - self.globals
        self.counter = itertools.count()
        self.loops: list[str] = []

    def temporary(self) -> str:
        return f"__tilery_{next(self.counter)}__"

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        rewritten: list[ast.stmt] = []
        for statement in statements:
            result = self.visit(statement)
            rewritten += [_at(each, statement) for each in (result if isinstance(result, list) else [result])]
        return rewritten

    def expr(self, node: ast.expr) -> ast.expr:
        return _at(self.visit(node), node)  # type: ignore[no-any-return]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.pattern):
            return node
        result = super().visit(node)
        if result is node or not hasattr(node, "lineno"):
            return result
        return [_at(each, node) for each in result] if isinstance(result, list) else _at(result, node)

    def refresh(self, statement: ast.stmt) -> list[ast.stmt]:
        """Call this before `statement` is rewritten."""
        nodes = list(own_nodes([statement]))
        targets = (node.target for node in nodes if isinstance(node, ast.comprehension))
        private = {part for target in targets for part in ast.walk(target)}
        names = (node for node in nodes if isinstance(node, ast.Name) and node not in private)
        return [
            ast.If(_hook("is_stale", name), [_set(name, _hook("value_of", name))], [])
            for name in dict.fromkeys(node.id for node in names if isinstance(node.ctx, ast.Store))
            if name in self.own_names
        ]

    # Expressions

    def visit_Name(self, node: ast.Name | ast.Subscript | ast.Attribute) -> ast.AST:
        return (
            _hook("whole", self.loaded(node)) if isinstance(node.ctx, ast.Load) else self.generic_visit(node)
        )

    visit_Subscript = visit_Attribute = visit_Name

    def loaded(self, node: ast.expr) -> ast.expr:
        """`node` where only a part of its value may be wanted."""
        if isinstance(node, ast.Subscript | ast.Attribute):
            return _at(_hook("fetch", self.place(node)), node)
        if not isinstance(node, ast.Name):
            return self.expr(node)
        value: ast.expr = node if node.id in self.inner_names else _hook("outer", node.id, node)
        is_followed = node.id in self.own_names or node.id in self.globals
        return _at(_hook("read", node.id, value) if is_followed else value, node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        is_overloaded = isinstance(node.func, ast.Name) and node.func.id in OVERLOADED
        self.generic_visit(node)
        if is_overloaded:
            node.func = _at(_hook("overload", node.func), node.func)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if _assigns_a_name(node.values[1:]):
            return self.generic_visit(node)
        result, *others = map(self.expr, node.values)
        for other in others:
            result = _hook("both" if isinstance(node.op, ast.And) else "either", result, _deferred(other))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _hook("negate", self.expr(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if _assigns_a_name((node.body, node.orelse)):
            return self.generic_visit(node)
        arms = (_deferred(self.expr(arm)) for arm in (node.body, node.orelse))
        return _hook("choose", self.expr(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return _compared(self.expr(node.left), node.ops[0], self.expr(node.comparators[0]))
        if _assigns_a_name(node.comparators):
            return self.generic_visit(node)
        links: list[ast.expr] = []
        for op, right in zip(node.ops, node.comparators, strict=True):
            test = _deferred(_compared(_load("a"), op, _load("b")), "a", "b")
            links.append(ast.Tuple([test, _deferred(self.expr(right))], ast.Load()))
        return _hook("chain", self.expr(node.left), *links)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        return ast.NamedExpr(node.target, self.assigned(node.target.id, self.expr(node.value)))

    # Assignments

    def assigned(self, name: str, value: ast.expr, *, is_evaluated: bool = False) -> ast.expr:
        """`is_evaluated` says that `target` has been called already, ahead of the right side."""
        held: list[ast.expr] = [_load(name)] if name in self.nonlocals else []
        if name in self.globals:
            held = [_hook("global_value", _deferred(_load(name)))]
        return _hook("assign", name if is_evaluated else _hook("target", name), value, *held)

    def mangled(self, name: str) -> str:
        if self.class_name and name.startswith("__") and not name.endswith("__"):
            return f"_{self.class_name.lstrip('_')}{name}"
        return name

    def place(self, target: ast.Subscript | ast.Attribute) -> ast.expr:
        owner = self.loaded(target.value)
        if isinstance(target, ast.Attribute):
            return _hook("attribute", owner, self.mangled(target.attr))
        keys = ast.Attribute(_load(ACTIVATION), "keys", ast.Load())
        return _hook("item", owner, ast.Subscript(keys, self.expr(target.slice), ast.Load()))

    def distribute(self, target: ast.expr, held: str, *, only_names: bool = False) -> list[ast.stmt]:
        """Assign the temporary `held` to `target`. With `only_names`, nothing is stored or computed."""
        if isinstance(target, ast.Name):
            if only_names:
                return [_set(target.id, _hook("name", target.id, _load(held)))]
            return [_set(target.id, self.assigned(target.id, _load(held), is_evaluated=True))]
        if isinstance(target, ast.Subscript | ast.Attribute):
            return [ast.Expr(_hook("store", self.place(target), _load(held)))]
        assert isinstance(target, ast.Tuple | ast.List)
        parts: list[ast.expr] = []
        statements: list[ast.stmt] = []
        for element in target.elts:
            part = self.temporary()
            stored = ast.Name(part, ast.Store())
            is_starred = isinstance(element, ast.Starred)
            parts.append(ast.Starred(stored, ast.Store()) if is_starred else stored)
            inner = element.value if isinstance(element, ast.Starred) else element
            statements += self.distribute(inner, part, only_names=only_names)
        return [ast.Assign([ast.Tuple(parts, ast.Store())], _load(held)), *statements]

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        first, value = node.targets[0], self.expr(node.value)
        if len(node.targets) == 1 and isinstance(first, ast.Name):
            return [_set(first.id, self.assigned(first.id, value))]
        pattern, held = _pattern(first), self.temporary()
        if isinstance(pattern, tuple) and isinstance(value, ast.Tuple) and len(value.elts) == len(pattern):
            value.elts = [
                element if isinstance(element, ast.Starred) else _at(_named(name, element), element)
                for name, element in zip(pattern, value.elts, strict=True)
            ]
        statements: list[ast.stmt] = [ast.Expr(_hook("target", pattern)), _set(held, value)]
        return statements + [each for target in node.targets for each in self.distribute(target, held)]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if not isinstance(node.target, ast.Name):
            return [node] if node.value is None else self.visit_Assign(ast.Assign([node.target], node.value))
        name, annotation = node.target.id, self.expr(annotation_tree(node.annotation))
        if node.value is not None:
            return [
                _set(
                    name,
                    _hook("annotate", _hook("target", name), _deferred(annotation), self.expr(node.value)),
                )
            ]
        if name in self.parameters:
            return [_set(name, _hook("declare", name, _load(name), annotation))]
        return [
            ast.If(_hook("is_thread_level"), [_set(name, _hook("annotate", name, _deferred(annotation)))], [])
        ]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        operator, value = _IN_PLACE[type(node.op)], self.expr(node.value)
        if isinstance(node.target, ast.Name):
            name = node.target.id
            combined = _hook("combine", operator, self.loaded(_at(_load(name), node)), value)
            return [_set(name, self.assigned(name, combined))]
        place = self.temporary()
        combined = _hook("combine", operator, _hook("fetch", _load(place)), value)
        return [_set(place, self.place(node.target)), ast.Expr(_hook("store", _load(place), combined))]

    def visit_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        names = [
            each.id for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is ast.Del
        ]
        self.generic_visit(node)
        return [node, *(ast.Expr(_hook("forget", name)) for name in names)]

    # Control flow

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch, after = self.temporary(), self.refresh(node)
        statements: list[ast.stmt] = [
            _set(branch, _hook("branch", self.expr(node.test))),
            ast.If(_method(branch, "enters_then"), self.block(node.body), []),
        ]
        if node.orelse:
            statements.append(
                ast.If(_method(branch, "enters_else"), _copied(after) + self.block(node.orelse), [])
            )
        return [*statements, ast.Expr(_method(branch, "close")), *after]

    def repeat(self, node: ast.For | ast.While, header: ast.expr) -> list[ast.stmt]:
        loop, item, after = self.temporary(), self.temporary(), self.refresh(node)
        body = self.distribute(node.target, item, only_names=True) if isinstance(node, ast.For) else []
        self.loops.append(loop)
        body += self.block(node.body)
        self.loops.pop()
        statements = [_set(loop, header), ast.For(ast.Name(item, ast.Store()), _load(loop), body, []), *after]
        if node.orelse:
            statements.append(ast.If(_method(loop, "enters_else"), self.block(node.orelse), []))
        return statements

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        return self.repeat(node, _hook("loop", self.expr(node.iter), _pattern(node.target)))

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        if _assigns_a_name([node.test]):
            return [ast.Expr(_hook("refuse_assigning_condition"))]
        return self.repeat(node, _hook("loop_while", _deferred(self.expr(node.test))))

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return ast.If(_method(self.loops[-1], "jump", "break"), [ast.Continue()], [])

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return ast.If(_method(self.loops[-1], "jump", "continue"), [ast.Continue()], [])

    def visit_With(self, node: ast.With) -> ast.stmt:
        body = self.block(node.body)
        for item in reversed(node.items):
            entered = self.temporary()
            if item.optional_vars is not None:
                body = self.distribute(item.optional_vars, entered, only_names=True) + body
            manager = _hook("enter", self.expr(item.context_expr), _pattern(item.optional_vars))
            body = [ast.With([ast.withitem(manager, ast.Name(entered, ast.Store()))], body)]
        return body[0]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_hook("leave", self.expr(node.value) if node.value else None))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        text = ast.unparse(node.test)
        message = _deferred(self.expr(node.msg)) if node.msg else None
        return ast.Expr(_hook("check", self.expr(node.test), text, message))


def _named(name: Pattern, value: ast.expr) -> ast.expr:
    return _hook("second", _hook("suggest", name), value)
