"""Traces a Python function into a `PrimFunc`, as `T.prim_func` does."""

from __future__ import annotations

import ast
import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from tilery import ir
from tilery.errors import Span
from tilery.ir import Body, Buffer, PrimFunc, Scope, Var
from tilery.ir.traversal import free_vars
from tilery.language import source
from tilery.language.activation import Activation
from tilery.language.buffers import Array
from tilery.language.declarations import define_parameter, is_pointer_annotation, make_parameter
from tilery.language.diagnostics import builtin, describe, explain, here, mistake, warn
from tilery.language.foreign import Handle
from tilery.language.names import Unreadable
from tilery.language.rewriter import ACTIVATION, rewrite
from tilery.language.scalars import Scalar
from tilery.language.tracer import Tracer, active, is_dynamic_size

_HOST_STATEMENTS = (ir.Bind, ir.Assert, ir.DeclBuffer, ir.Break, ir.Continue, ir.Launch)


class TracedFunction:
    """A user's function, with what it takes to run its body against a tracer. Make it at decoration."""

    def __init__(self, function: object, decorator: str) -> None:
        self.function = source.plain_function(function, decorator)
        self.signature = inspect.signature(self.function)
        self.tree = source.definition_of(self.function).tree
        self.span = Span(self.function.__code__.co_filename, self.tree.lineno)
        self._scope = source.annotation_scope(self.function)
        parameters = (node for node in ast.walk(self.tree.args) if isinstance(node, ast.arg))
        self._parameter_lines = {node.arg: node.lineno for node in parameters}
        # The bare `name: annotation` statements that speak of parameters.
        self.body_annotations = {
            node.target.id: source.annotation_tree(node.annotation)
            for node in source.own_nodes(self.tree.body)
            if isinstance(node, ast.AnnAssign) and node.value is None and isinstance(node.target, ast.Name)
            if node.target.id in self.signature.parameters
        }

    @functools.cached_property
    def _twin(self) -> FunctionType:
        return rewrite(self.function, self._scope)

    def is_local(self, name: str) -> bool:
        code = self.function.__code__
        return name in code.co_varnames + code.co_cellvars

    def span_of(self, parameter: str) -> Span:
        return Span(self.span.file, self._parameter_lines.get(parameter, self.span.line))

    def evaluate(self, expression: ast.expr, fallback: Mapping[str, Any]) -> Any:
        """An annotation's value in the function's defining scope. `fallback` has the names missing there."""
        code, cells = self.function.__code__, self.function.__closure__ or ()
        names = dict(ChainMap(self._scope, self.function.__globals__, dict(fallback)))
        for name, cell in zip(code.co_freevars, cells, strict=True):
            with suppress(ValueError):  # The enclosing function has not assigned it yet.
                names[name] = cell.cell_contents
        return eval(compile(ast.Expression(expression), code.co_filename, "eval", dont_inherit=True), names)

    def postponed_annotation(self, parameter: str) -> ast.expr | None:
        """The annotation in the signature, if Python has kept it as text."""
        if type(self.signature.parameters[parameter].annotation) is not str:
            return None
        node = next(n for n in ast.walk(self.tree.args) if isinstance(n, ast.arg) and n.arg == parameter)
        if node.annotation is None or not (
            self.function.__code__.co_flags & source.POSTPONED or isinstance(node.annotation, ast.Constant)
        ):
            return None
        return source.annotation_tree(node.annotation)

    def annotation(self, parameter: str, fallback: Mapping[str, Any]) -> Any:
        """The annotation in the signature, or None."""
        postponed = self.postponed_annotation(parameter)
        if postponed is not None:
            return self.evaluate(postponed, fallback)
        annotation = self.signature.parameters[parameter].annotation
        return None if annotation is inspect.Parameter.empty else annotation

    def run(self, activation: Activation, arguments: Mapping[str, Any]) -> Any:
        named = {name: activation.name(name, value) for name, value in arguments.items()}
        bound = inspect.BoundArguments(self.signature, named)
        return self._twin(*bound.args, **bound.kwargs, **{ACTIVATION: activation})


class Trace:
    """One run of a function's body. Its parameters that are not in `static` are run-time ones."""

    def __init__(self, traced: TracedFunction, static: Mapping[str, Any]) -> None:
        self.traced, self.static = traced, static
        self.tracer = Tracer(traced.span)
        self.parameters: dict[str, Buffer | Var] = {}

    def declare(self, name: str, annotation: Any, span: Span | None) -> Array | Scalar:
        if name in self.parameters:
            raise mistake(f"the parameter {name} is annotated twice", "remove one of the annotations", span)
        parameter = self.parameters[name] = make_parameter(name, annotation, span)
        define_parameter(self.tracer, parameter)
        if isinstance(parameter, Var) and is_pointer_annotation(annotation):
            return Handle(parameter, self.parameters)
        return Array(parameter) if isinstance(parameter, Buffer) else Scalar(parameter)

    def _declare_in_body(self, name: str, value: Any, annotation: Any) -> Any:
        return value if name in self.static else self.declare(name, annotation, here())

    def _arguments(self) -> dict[str, Any]:
        arguments = dict(self.static)
        for name, parameter in self.traced.signature.parameters.items():
            if name in arguments:
                continue
            span = self.traced.span_of(name)
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise mistake(f"a kernel cannot take `{parameter}`", "name and annotate each parameter", span)
            if name in self.traced.body_annotations:
                arguments[name] = Unreadable(
                    f"the parameter {name} is used ahead of its annotation",
                    f"put `{name}: T.Tensor(shape, dtype)` first, with sizes from T.const or T.dynamic",
                )
            else:
                arguments[name] = self.declare(name, self.traced.annotation(name, arguments), span)
        return arguments

    def run(self) -> PrimFunc:
        token = active.set(self.tracer)
        try:
            result = self.traced.run(Activation(self.tracer, self._declare_in_body), self._arguments())
            func = self._finish(result)
        except Exception as error:
            raise explain(error, self.traced.span)  # noqa: B904 (`explain` sets the cause)
        finally:
            active.reset(token)
        for span, message in self.tracer.warnings.items():
            warn(message, span)
        return func

    def _finish(self, result: object) -> PrimFunc:
        tracer, traced = self.tracer, self.traced
        if tracer.scopes:
            tracer.scopes.close()
        body = tracer.close(tracer.blocks[0])
        declared = (self.parameters.get(name) for name in traced.signature.parameters)
        parameters = (*filter(None, declared), *tracer.outputs)
        self._check_sizes()
        if any(isinstance(node, ir.Launch) for node in _host_statements(body)):
            _check_host(body)
        outputs = tuple(map(parameters.index, self._returned(result)))
        return PrimFunc(
            traced.function.__name__, parameters, body, outputs, *self.options(), span=traced.span
        )

    def options(self) -> tuple[tuple[tuple[str, Any], ...], tuple[str, ...]]:
        return tuple(self.tracer.pass_configs.items()), tuple(self.tracer.compile_flags)

    def _returned(self, result: object) -> list[Buffer]:
        values = [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
        returns = [node for node in source.own_nodes(self.traced.tree.body) if isinstance(node, ast.Return)]
        span = Span(self.traced.span.file, returns[-1].lineno) if returns else self.traced.span
        returned: list[Buffer] = []
        for value in values:
            if not isinstance(value, Array) or value.buffer not in self.tracer.outputs:
                raise mistake(
                    f"a kernel can return only tensors made by T.empty, not {describe(value)}",
                    "declare the result with T.empty(shape, dtype), or write to a parameter instead",
                    span,
                )
            if value.buffer in returned:
                raise mistake(f"{value.name} is returned twice", "return each output once", span)
            returned.append(value.buffer)
        for output in self.tracer.outputs:
            if output not in returned:
                raise mistake(
                    f"{output.name} is made by T.empty, but is not returned",
                    "return it, or use T.alloc_global for scratch memory",
                    output.span,
                )
        return returned

    def _check_sizes(self) -> None:
        known = free_vars(tuple(self.parameters.values()))
        used = dict(self.tracer.sizes_used)
        for output in self.tracer.outputs:
            used.update(dict.fromkeys(free_vars(output.shape), output.span))
        by_name: dict[str, Var] = {}
        for var in filter(is_dynamic_size, (*known, *used)):
            if by_name.setdefault(var.name, var) is not var:
                raise mistake(
                    f"the dynamic size {var.name} is both {by_name[var.name].dtype} and {var.dtype}",
                    "give it one dtype, or use two names",
                    self.traced.span,
                )
        for var, span in used.items():
            if var not in known:
                raise mistake(
                    f"the size {var.name} cannot be read from the arguments",
                    "use it in the shape or strides of a tensor parameter, or make it a scalar parameter",
                    span,
                )


def _host_statements(body: Body) -> list[ir.Stmt]:
    """The statements outside the launches, without the control flow around them."""
    found: list[ir.Stmt] = []
    for statement in body:
        if isinstance(statement, ir.If):
            found += _host_statements(statement.then_body + statement.else_body)
        elif isinstance(statement, ir.For | ir.While):
            found += _host_statements(statement.body)
        else:
            found.append(statement)
    return found


def _check_host(body: Body) -> None:
    for statement in _host_statements(body):
        if isinstance(statement, ir.Allocate):
            if statement.buffer.scope is not Scope.GLOBAL:
                raise mistake(
                    f"{statement.buffer.name} is on chip, but is allocated outside T.Kernel",
                    "move it inside `with T.Kernel(...)`, or use T.alloc_global to share it between launches",
                    statement.span,
                )
        elif not isinstance(statement, _HOST_STATEMENTS):
            raise mistake(
                "this statement is outside T.Kernel, where memory can only be read",
                "move it inside `with T.Kernel(...)`",
                statement.span,
            )


@builtin
def prim_func(
    func: Callable[..., Any] | None = None, *, private: bool = False, check_well_formed: bool = False
) -> Any:
    """Trace a function into a program, now."""
    if func is None:
        return prim_func
    traced = TracedFunction(func.__func__ if inspect.ismethod(func) else func, "T.prim_func")
    static = {next(iter(traced.signature.parameters)): func.__self__} if inspect.ismethod(func) else {}
    return Trace(traced, static).run()
