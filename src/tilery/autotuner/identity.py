"""Describes the user's values and functions as JSON that is the same in every process and release.

A function is described by its text and by whatever that text names, so an edit to a macro, a helper or a
captured value shows without any tracing. Installed libraries count by name only, and arrays by type.
"""

from __future__ import annotations

import ast
import copy
import dis
import enum
import functools
import hashlib
import inspect
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tilery.ir import PrimFunc
from tilery.language.scalars import Scalar
from tilery.language.source import find_definition, nested_code
from tilery.profiler.values import size_names

_Path = tuple[str, ...]  # a dotted name

_STANDARD = os.path.dirname(os.__file__) + os.sep
_MAX_DEPTH = 48
# A name that a function calls one of these on is a log or a memo, and no setting.
_MUTATORS = frozenset({"add", "append", "appendleft", "clear", "extend", "insert", "pop", "setdefault"})


def digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:32]


def identify(value: object, home: str | None = None) -> Any:
    """The package of the module `home` counts as the user's, even if it is installed."""
    return _Describer((home or "").partition(".")[0]).describe(value)


class _Describer:
    def __init__(self, home: str) -> None:
        self._home = home
        self._enclosing: list[int] = []
        # Each function, class and object is described once, and then by its number.
        self._seen: dict[int, tuple[int, object]] = {}

    def describe(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return value.value if isinstance(value, str) else f"{type(value).__name__}.{value.name}"
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if id(value) in self._enclosing or len(self._enclosing) > _MAX_DEPTH:
            return "..."
        self._enclosing.append(id(value))
        description = self._compound(value)
        self._enclosing.pop()
        return description

    def _compound(self, value: Any) -> Any:
        describe = self.describe
        match value:
            case tuple() | list():
                return [describe(each) for each in value]
            case set() | frozenset():
                return {"set": sorted((identify(each, self._home) for each in value), key=digest)}
            case dict():
                keys = {key if isinstance(key, str) else digest(identify(key)): key for key in value}
                return {text: describe(value[keys[text]]) for text in sorted(keys)}
            case bytes() | complex() | range() | np.dtype():
                return str(value)
            case Scalar():
                return {"dynamic": size_names(value.expr)}
            case PrimFunc():
                return value.script()
            case ModuleType():
                return {"module": value.__name__ if self._is_foreign(value.__name__) else None}
            case functools.partial():
                return {"partial": describe((value.func, value.args, value.keywords))}
            case MethodType():
                return {"method": describe((value.__func__, value.__self__))}
            case property():
                return describe(value.fget)
        kind = type(value)
        if hasattr(kind, "__dlpack__"):
            return {"array": [str(getattr(value, name, None)) for name in ("dtype", "shape")]}
        if kind.__name__ in ("dtype", "builtin_function_or_method", "ufunc"):
            return getattr(value, "__name__", str(value))
        if id(value) in self._seen:
            return {"again": self._seen[id(value)][0]}
        self._seen[id(value)] = len(self._seen), value
        return self._definition(value)

    def _definition(self, value: Any) -> Any:
        if isinstance(value, type):
            if self._is_foreign(value.__module__):
                return {"class": value.__name__}
            members = {name: each for name, each in vars(value).items() if not name.startswith("_")}
            return {"class": self.describe((value.__bases__, members, vars(value).get("__call__")))}
        if inspect.getattr_static(value, "__wrapped__", None) is not None:  # macros and jit functions too
            return self.describe(value.__wrapped__)
        if isinstance(value, FunctionType):
            return value.__qualname__ if self._is_foreign(value.__module__) else self._function(value)
        kind = type(value)
        if self._is_foreign(kind.__module__) and not isinstance(value, SimpleNamespace):
            return {"object": kind.__name__}
        names = getattr(kind, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
        fields = {name: getattr(value, name, None) for name in names if not name.startswith("_")}
        return {"object": self.describe((kind, fields))}

    def _function(self, function: FunctionType) -> str:
        code = function.__code__
        scope = dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has not been assigned yet.
                scope[name] = cell.cell_contents
        definition = find_definition(function)
        if definition is None:
            text, paths = _bytecode(code), self._paths_in_bytecode(code, scope)
        else:
            text, paths = _read(definition.tree)
        named = {".".join(path): self._follow(path, scope) for path in paths if path[0] in scope}
        return digest([text, self.describe((named, function.__defaults__, function.__kwdefaults__))])

    def _paths_in_bytecode(self, code: CodeType, scope: Mapping[str, Any]) -> list[_Path]:
        codes = [code]
        for each in codes:
            codes += nested_code(each)
        names = {name for each in codes for name in each.co_names}
        steps = [step for each in codes for step in dis.get_instructions(each)]
        loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        roots = [name for name in loaded.union(code.co_freevars) if name in scope]
        if names & _MUTATORS:
            roots = [name for name in roots if not isinstance(scope[name], list | set)]
        paths: list[_Path] = [(root,) for root in roots]
        return paths + [(root, name) for root in roots for name in names & self._members(scope[root]).keys()]

    def _follow(self, path: _Path, scope: Mapping[str, Any]) -> Any:
        value = scope[path[0]]
        for name in path[1:]:
            if name not in self._members(value):
                break
            value = self._members(value)[name]
        return value

    def _members(self, value: object) -> Mapping[str, Any]:
        """The attributes that are worth following."""
        is_library = isinstance(value, ModuleType) and self._is_foreign(value.__name__)
        return {} if is_library or callable(value) else getattr(value, "__dict__", {})

    def _is_foreign(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package in ("tilery", "builtins"):
            return True
        file = getattr(sys.modules.get(module or ""), "__file__", None)
        if file is None:
            return package in sys.stdlib_module_names
        return package not in (self._home, "__main__") and (file.startswith(_STANDARD) or "-packages" in file)


@functools.lru_cache(maxsize=256)
def _read(definition: ast.FunctionDef) -> tuple[str, list[_Path]]:
    """The text without comments, layout and decorators, and the dotted names that it only reads."""
    tree = copy.copy(definition)
    tree.decorator_list = []
    nodes = list(ast.walk(tree))
    inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    paths = {_path(node) for node in nodes if id(node) not in inner}
    changed = {path for node in nodes for path in _changed_by(node) if path}
    kept = [path for path in paths if path and not any(path[: len(each)] == each for each in changed)]
    return ast.unparse(tree), kept


def _path(node: ast.AST) -> _Path:
    if isinstance(node, ast.Attribute) and (start := _path(node.value)):
        return (*start, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()


def _changed_by(node: ast.AST) -> Iterator[_Path]:
    match node:
        case ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
            yield (name,)
        case ast.alias(name, other):
            yield (other or name,)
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
