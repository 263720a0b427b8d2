"""Describes the user's values and functions as JSON that is the same in every process and release.

A function is described by its text and by whatever that text names, so an edit to a macro, a helper or a
captured value shows without any tracing. Installed packages count by name only, and arrays by type.
"""

from __future__ import annotations

import ast
import copy
import enum
import functools
import hashlib
import inspect
import json
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tilery.ir import PrimFunc
from tilery.language.scalars import Scalar
from tilery.language.source import find_definition, nested_code
from tilery.profiler.values import size_names

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_DEPTH = 24
# A name that a function calls one of these on is a log or a memo, and no setting.
_MUTATORS = frozenset({"add", "append", "appendleft", "clear", "extend", "insert", "pop", "setdefault"})


def digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:32]


def identify(value: object, within: tuple[int, ...] = ()) -> Any:
    """`within` holds the ids of the values that are being described, of which this is a part."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, str) else f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic):
        return identify(value.item())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if id(value) in within or len(within) > _MAX_DEPTH:
        return "..."
    return _identify_object(value, (*within, id(value)))


def _identify_object(value: Any, within: tuple[int, ...]) -> Any:
    def part(each: object) -> Any:
        return identify(each, within)

    match value:
        case tuple() | list():
            return [part(each) for each in value]
        case set() | frozenset():
            return {"set": sorted(map(part, value), key=digest)}
        case Mapping() if value is not os.environ:
            return {key if isinstance(key, str) else digest(part(key)): part(value[key]) for key in value}
        case bytes() | complex() | range() | np.dtype():
            return str(value)
        case Scalar():
            return {"dynamic": size_names(value.expr)}
        case PrimFunc():
            return value.script()
        case ModuleType():
            return {"module": value.__name__ if _is_installed_module(value.__name__) else None}
        case functools.partial():
            return {"partial": part((value.func, value.args, value.keywords))}
        case MethodType():
            return {"method": part((value.__func__, value.__self__))}
        case property():
            return part(value.fget)
        case type() if not _is_installed_module(value.__module__):
            members = {name: each for name, each in vars(value).items() if not name.startswith("_")}
            return {"class": part((value.__bases__, members, vars(value).get("__call__")))}
        case type():
            return {"class": value.__name__}
    if inspect.getattr_static(value, "__wrapped__", None) is not None:  # macros and jit functions too
        return part(value.__wrapped__)
    if isinstance(value, FunctionType):
        return value.__qualname__ if _is_installed(value.__code__.co_filename) else _function(value, within)
    kind = type(value)
    if hasattr(kind, "__dlpack__"):
        return {"array": [str(getattr(value, name, None)) for name in ("dtype", "shape")]}
    if kind.__name__ in ("dtype", "builtin_function_or_method", "ufunc"):
        return getattr(value, "__name__", str(value))
    is_data = isinstance(value, SimpleNamespace) or hasattr(kind, "__dataclass_fields__")
    if not is_data and _is_installed_module(kind.__module__):
        return part(kind)
    names = getattr(kind, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
    return {"object": part((kind, {name: getattr(value, name, None) for name in names if name[0] != "_"}))}


def _function(function: FunctionType, within: tuple[int, ...]) -> Any:
    code = function.__code__
    scope = dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has not been assigned yet.
            scope[name] = cell.cell_contents
    definition = find_definition(function)
    if definition is None:
        text, paths = _bytecode(code), _paths_in_bytecode(code, scope)
    else:
        text, all_paths = _read(definition.tree)
        own = {*code.co_varnames, *code.co_cellvars}
        paths = [path for path in all_paths if path[0] not in own]
    named = {".".join(path): _follow(path, scope) for path in paths if path[0] in scope}
    return digest([text, identify((named, function.__defaults__, function.__kwdefaults__), within)])


@functools.lru_cache(maxsize=256)
def _read(definition: ast.FunctionDef) -> tuple[str, list[tuple[str, ...]]]:
    """The text without comments, layout and decorators, and the dotted names that it only reads."""
    tree = copy.copy(definition)
    tree.decorator_list = []
    nodes = list(ast.walk(tree))
    inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    paths = {_path(node) for node in nodes if id(node) not in inner}
    changed = {path for node in nodes for path in _changed_by(node) if path}
    # Names of nested functions' own, which a global of the same name has nothing to do with.
    changed |= {(node.arg,) for node in nodes if isinstance(node, ast.arg)} - {
        _path(node) for each in nodes if isinstance(each, ast.arg) for node in ast.walk(each)
    }
    kept = [path for path in paths if path and not any(path[: len(each)] == each for each in changed)]
    return ast.unparse(tree), kept


def _path(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute) and (start := _path(node.value)):
        return (*start, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()


def _changed_by(node: ast.AST) -> Iterator[tuple[str, ...]]:
    match node:
        case ast.Subscript(value, _, ast.Store()):
            yield _path(value)
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            yield _path(node)
        case ast.Expr(ast.Call(ast.Attribute(value, method))) if method in _MUTATORS:
            yield _path(value)


def _bytecode(code: CodeType) -> Any:
    """For lambdas, and functions whose text is lost."""
    constants = [_bytecode(each) if isinstance(each, CodeType) else identify(each) for each in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]


def _paths_in_bytecode(code: CodeType, scope: Mapping[str, Any]) -> list[tuple[str, ...]]:
    codes = [code]
    for each in codes:
        codes += nested_code(each)
    names = {name for each in codes for name in each.co_names}
    roots = [name for name in names.union(code.co_freevars) if name in scope]
    if names & _MUTATORS:
        roots = [name for name in roots if not isinstance(scope[name], list | set)]
    members = [(root, name) for root in roots for name in names if name in _namespace(scope[root])]
    return [(root,) for root in roots] + members


def _namespace(value: object) -> Mapping[str, Any]:
    """The attributes that are worth following."""
    if isinstance(value, ModuleType) and _is_installed_module(value.__name__):
        return {}
    return {} if callable(value) else getattr(value, "__dict__", {})


def _follow(path: tuple[str, ...], scope: Mapping[str, Any]) -> Any:
    value = scope[path[0]]
    for name in path[1:]:
        if name not in _namespace(value):
            break
        value = _namespace(value)[name]
    return value


def _is_installed_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return name.partition(".")[0] in sys.stdlib_module_names or (file is not None and _is_installed(file))


@functools.cache
def _is_installed(file: str) -> bool:
    """Whether it is Python's, Tilery's or a numerical library's. An installed kernel is still the user's."""
    libraries = [sys.modules.get(name) for name in ("numpy", "scipy", "torch", "ml_dtypes")]
    roots = [os.path.dirname(each.__file__) + os.sep for each in libraries if each and each.__file__]
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in file
    return is_standard or file.startswith((_PACKAGE, *roots))
