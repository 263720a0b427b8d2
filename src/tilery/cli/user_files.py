"""Loading the user's Python file, and finding the kernels in it."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from tilery.autotuner import TunedFunction
from tilery.cli.reporting import UsageError
from tilery.errors import Span, TileryError, choices_hint
from tilery.ir import PrimFunc
from tilery.jit import JITFunction
from tilery.kernel import IRModule, Kernel
from tilery.language.source import find_definition, own_nodes

# Not "__main__", so that the file's own main() stays idle.
_MODULE_NAME = "__tilery_file__"


@contextlib.contextmanager
def running_user_code(path: Path) -> Iterator[None]:
    """Turn whatever the file raises into a message that points at its line."""
    try:
        yield
    except TileryError as error:
        error.locate(_deepest_line(error, path))
        raise
    except SyntaxError as error:
        span = Span(error.filename, error.lineno) if error.filename and error.lineno else None
        raise TileryError(f"{type(error).__name__}: {error.msg}", span=span) from None
    except (Exception, SystemExit) as error:
        hint = None
        if isinstance(error, SystemExit):
            hint = 'put what the file does as a script under `if __name__ == "__main__":`'
        elif isinstance(error, ImportError) and (error.name or "").partition(".")[0] in ("tilelang", "tvm"):
            hint = "import from tilery instead, as in `import tilery as tilelang` or `tilery.tvm`"
        message = ": ".join(filter(None, (type(error).__name__, str(error))))
        raise TileryError(message, hint=hint, span=_deepest_line(error, path)) from None


def _deepest_line(error: BaseException, path: Path) -> Span | None:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return Span(str(path), frames[-1].lineno or 1) if frames else None


def load_kernel(reference: str) -> tuple[Path, str, Any]:
    """The file, name and object that FILE[:KERNEL] refers to."""
    file, colon, name = reference.rpartition(":")
    if not colon or not name.isidentifier():
        file, name = reference, ""
    path = Path(file)
    names = vars(_import_file(path))
    kernels = [key for key, value in names.items() if _is_kernel(value, path)]
    if not name:
        name = _only_kernel(path, kernels, names)
    elif name not in names:
        raise UsageError(f"{path} has no kernel named {name}", hint=choices_hint(name, kernels))
    elif not _is_kernel(names[name], path) and not callable(names[name]):
        raise UsageError(f"{name} in {path} is not a kernel", hint=choices_hint("", kernels))
    return path, name, names[name]


def _import_file(path: Path) -> ModuleType:
    try:
        text = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if b"\0" in text:
        raise UsageError(f"{path} is not Python source text", hint="name a .py file, saved as UTF-8")
    module = sys.modules[_MODULE_NAME] = ModuleType(_MODULE_NAME)
    module.__file__ = str(path)
    # As `python FILE` would have them.
    sys.argv = [str(path)]
    sys.path.insert(0, str(path.resolve().parent))
    with running_user_code(path):
        exec(compile(text, str(path), "exec", dont_inherit=True), vars(module))
    return module


def _only_kernel(path: Path, kernels: list[str], names: dict[str, Any]) -> str:
    if not kernels:
        raise UsageError(
            f"{path} has no kernel",
            hint="define a @tilery.jit function, a @T.prim_func, or a function that returns a prim_func",
        )
    own = [name for name in kernels if _file_of(names[name]) == str(path)] or kernels
    # What the file compiles for its own use is no other choice.
    programs = [name for name in own if not isinstance(names[name], Kernel)] or own
    if len({id(names[name]) for name in programs}) == 1:
        return programs[0]
    if path.stem in programs:
        return path.stem
    raise UsageError(
        f"{path} has several kernels: {', '.join(programs)}", hint=f"name one, as in {path}:{programs[0]}"
    )


def _file_of(kernel: Any) -> str | None:
    if isinstance(kernel, PrimFunc):
        return kernel.span.file if kernel.span else None
    function = inspect.unwrap(kernel)
    return function.__code__.co_filename if isinstance(function, FunctionType) else None


def _is_kernel(value: object, path: Path) -> bool:
    if isinstance(value, FunctionType):
        return value.__code__.co_filename == str(path) and _returns_a_prim_func(value)
    return isinstance(value, PrimFunc | IRModule | Kernel | JITFunction | TunedFunction)


def _returns_a_prim_func(function: FunctionType) -> bool:
    """Judged by its text: calling every function in the file to find out could do anything."""
    definition = find_definition(function)
    nodes = list(own_nodes(definition.tree.body)) if definition else []
    inner = {
        node.name
        for node in nodes
        if isinstance(node, ast.FunctionDef)
        and any("prim_func" in ast.unparse(decorator) for decorator in node.decorator_list)
    }
    returned = [node.value for node in nodes if isinstance(node, ast.Return)]
    return any(isinstance(value, ast.Name) and value.id in inner for value in returned)
