"""Finds the syntax tree of a function, and the names that its postponed annotations may use."""

from __future__ import annotations
import __future__

import ast
import inspect
import itertools
import linecache
import os
import sys
import textwrap
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from tilery.dtypes import DType
from tilery.errors import CompileError, Span
from tilery.language.diagnostics import describe, mistake, warn

POSTPONED = __future__.annotations.compiler_flag

# A file that is older than this has not been edited under the running program.
_STARTED = time.time()
# The texts that each edited file has had, so that old code still finds its own source.
_earlier_texts: dict[str, list[str]] = {}
# By the id of their code.
_within_rewritten: dict[int, Definition] = {}
# Where a namespace keeps the texts that were executed in it.
_EXECUTED = "__tilery_sources__"
# Neither `catch_warnings` nor, in Python 3.11, `ast.parse` may run on two threads at once.
_parsing = threading.RLock()
# The code of the running factory, and what its own definition could see.
_inherited: ContextVar[tuple[CodeType | None, dict[str, Any]]] = ContextVar("inherited")


class Definition(NamedTuple):
    """The tree is shared: copy it before changing it."""

    tree: ast.FunctionDef
    class_name: str | None  # the innermost enclosing class, which private names are mangled with


def plain_function(function: object, decorator: str) -> FunctionType:
    """The function whose body `decorator` is to trace."""
    inner = inspect.unwrap(function) if callable(function) else function
    if not isinstance(inner, FunctionType) or inner.__name__ == "<lambda>":
        raise mistake(f"{decorator} takes a function, but got {describe(function)}", "put it above a `def`")
    if inner.__code__.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise mistake(
            f"{inner.__name__} cannot be traced, because it is a generator or a coroutine",
            "remove `yield` and `async`",
            span_of(inner.__code__),
        )
    return inner


def span_of(code: CodeType) -> Span:
    return Span(code.co_filename, code.co_firstlineno)


def definition_of(function: FunctionType) -> Definition:
    found = find_definition(function)
    if found is None:
        code = function.__code__
        raise mistake(
            f"the source of {code.co_name} cannot be found, and a kernel is traced from its source",
            f"{code.co_filename} has changed since it was imported: reload it"
            if os.path.isfile(code.co_filename)
            else "define it in a file or a notebook cell, not at the plain prompt; "
            "give exec a string that a variable holds, or use tilery.from_source(text)",
            span_of(code),
        )
    return found


def find_definition(function: FunctionType) -> Definition | None:
    code = function.__code__
    if id(code) in _within_rewritten:
        return _within_rewritten[id(code)]
    linecache.lazycache(code.co_filename, function.__globals__)
    # pytest rewrites the bytecode of a test file, which then matches no text.
    found = _find(id(code), code, "@pytest_ar" not in function.__globals__)
    return found or _find_executed(code, function.__globals__)


def note_rewritten(code: CodeType, definition: Definition) -> None:
    """The functions inside rewritten `code` were compiled with it, so their bytecode may match no text."""
    codes = nested_code(code)
    inner = _definitions_in(*definition) if codes else {}
    for each in codes:
        codes += nested_code(each)
        if found := inner.get((each.co_name, each.co_firstlineno)):
            _within_rewritten[id(each)] = found
            weakref.finalize(each, _within_rewritten.pop, id(each), None)


def _find_executed(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """`exec` keeps no source, but its caller mostly still holds the string, which compiles to this code."""
    header = f"def {code.co_name}"
    for held in itertools.chain(namespace.get(_EXECUTED, ()), _values_on_the_stack()):
        if type(held) is str and header in held:
            for text in (held, textwrap.dedent(held)):
                if code in _compiled(text, code.co_flags & POSTPONED):
                    # A factory defines its kernel later, when the caller may be gone.
                    namespace.setdefault(_EXECUTED, set()).add(text)
                    return _definitions(text).get((code.co_name, code.co_firstlineno))
    return None


def _values_on_the_stack() -> Iterator[object]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        yield from (*frame.f_code.co_consts, *frame.f_locals.values(), *frame.f_globals.values())


@lru_cache(maxsize=1024)
def _find(identity: int, code: CodeType, can_compare: bool) -> Definition | None:
    """Code objects that compare equal may come from different texts, hence `identity`."""
    text, may_be_newer = _read(code.co_filename)
    if may_be_newer and can_compare:
        texts = _earlier_texts.setdefault(code.co_filename, [])
        if text not in texts:
            texts[:] = [text, *texts[:7]]
        for candidate in (text, *texts):
            if code in _compiled(candidate, code.co_flags & POSTPONED):
                return _definitions(candidate).get((code.co_name, code.co_firstlineno))
        if not os.path.isfile(code.co_filename):
            return None
    found = _definitions(text).get((code.co_name, code.co_firstlineno))
    if found and may_be_newer and can_compare:
        warn(f"{code.co_name} was edited after it was imported; tracing the new text", span_of(code))
    return found


def _read(file: str) -> tuple[str, bool]:
    """The text of a file or notebook cell, and whether running code may have come from another."""
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)], True
    try:
        may_be_newer = os.stat(file).st_mtime > _STARTED - 1
    except OSError:
        return "".join(linecache.getlines(file)), False
    entry = linecache.cache.get(file)
    # An entry without a time was put there by hand, and outranks the file.
    if entry is not None and len(entry) == 4 and entry[1] is None:
        return "".join(entry[2]), False
    return "".join(linecache.updatecache(file)), may_be_newer


@contextmanager
def _quietly() -> Iterator[None]:
    """The text was compiled once already, and has had its warnings."""
    with _parsing, suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[str, int], Definition]:
    with _quietly():
        return _definitions_in(ast.parse(text), None)
    return {}


def _definitions_in(tree: ast.AST, class_name: str | None) -> dict[tuple[str, int], Definition]:
    pending, found = [(tree, class_name)], {}
    while pending:
        node, class_name = pending.pop()
        if isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found[node.name, first_line] = Definition(node, class_name)
        inner = node.name if isinstance(node, ast.ClassDef) else class_name
        pending += [(child, inner) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
    return found


@lru_cache(maxsize=16)
def _compiled(text: str, flags: int) -> list[CodeType]:
    codes: list[CodeType] = []
    with _quietly():
        codes.append(compile(text, "<compared>", "exec", flags, dont_inherit=True))
    for code in codes:
        codes += nested_code(code)
    return codes


def nested_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def annotation_tree(annotation: ast.expr) -> ast.expr:
    """An annotation, with one that is written in quotes parsed. A dtype's name stays a string."""
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        if not _names_a_dtype(annotation.value):
            with suppress(SyntaxError):
                parsed = ast.parse(annotation.value.strip(), mode="eval").body
                for node in ast.walk(parsed):
                    ast.copy_location(node, annotation)
                return parsed
    return annotation


def _names_a_dtype(text: str) -> bool:
    with suppress(CompileError):
        return bool(DType(text)) and text not in ("int", "float", "bool")
    return False


def annotation_scope(function: FunctionType) -> dict[str, Any]:
    """The locals of the enclosing functions that annotations in `function` name.

    Python does not close over a name that only a postponed annotation uses. So call this while the
    function is being defined, when its enclosing frames are still running.
    """
    definition = find_definition(function)
    if definition is None:
        return {}
    names = _annotation_names(definition.tree)
    scope: dict[str, Any] = {}
    factory, inherited = _inherited.get((None, {}))
    code = function.__code__
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and names:
        if any(inner is code for inner in nested_code(frame.f_code)):
            code = frame.f_code
            visible = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
            visible = inherited | visible if code is factory else visible
            scope = {name: value for name, value in visible.items() if name in names} | scope
        frame = frame.f_back
    return scope


@contextmanager
def inheriting(factory: CodeType | None, scope: dict[str, Any]) -> Iterator[None]:
    """Run a factory whose enclosing frames, which `scope` was taken from, may have returned."""
    token = _inherited.set((factory, scope))
    try:
        yield
    finally:
        _inherited.reset(token)


@lru_cache(maxsize=1024)
def _annotation_names(tree: ast.FunctionDef) -> frozenset[str]:
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation is not None:
            parts = ast.walk(annotation_tree(node.annotation))
            names.update(part.id for part in parts if isinstance(part, ast.Name))
    return frozenset(names)


def own_nodes(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    """The nodes of a body. Those of nested functions and classes are left out."""
    pending: list[ast.AST] = list(reversed(statements))
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            pending += reversed(list(ast.iter_child_nodes(node)))
