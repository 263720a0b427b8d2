"""Tilery's public surface, and the listing of it that every later release must honour.

`python -m support.surface`, from tests/, adds what is new to the listing. It never takes anything out.
"""

import ast
import enum
import importlib
import inspect
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import typer

import tilery
from tilery import settings
from tilery.backends.gpu.host.resources import Resources
from tilery.cli.app import app
from tilery.cli.show import Stage
from tilery.cli.store import CacheAction
from tilery.errors import Span
from tilery.jit import JITFunction
from tilery.kernel.kernel import Adapter
from tilery.language.buffers import Array
from tilery.language.declarations import Annotation
from tilery.language.thread_level.ptx import Namespace

LISTING = Path(__file__).parent.parent / "compatibility" / "surface.txt"

# Besides `tilery`, and the modules that an `__all__` names.
MODULES = """autotuner compat profiler testing transform utils language.fp8
    carver carver.roller.rasterization cuda engine engine.callback tileop""".split()  # noqa: SIM905
# Classes that calls give, and that no `__all__` names.
GIVEN = {
    "jit_function": JITFunction,
    "buffer": Array,
    "span": Span,
    "resources": Resources,
    "adapter": Adapter,
}
# Members that only Tilery itself uses, in subclasses too. `__init__` says that users never make one.
INTERNAL = {
    "Adapter": "__init__",
    "Array": "__init__ buffer describe node region",
    "AutoTuner": "configs fn",
    "AutotuneResult": "__init__",
    "Counts": "__init__ add",
    "DType": "convert stored_as",
    "DeviceArray": "__init__ view",
    "Format": "__init__ has_crd has_pos repeats",
    "IRModule": "entry",
    "IndexVar": "access assign",
    "JITFunction": "__init__ options run_time_parameters with_request",
    "Kernel": "__init__ artifact",
    "Node": "fields",
    "PackedWeight": "__init__ values",
    "Param": "__init__ of",
    "PersistentTileScheduler": "describe",
    "QuantizedWeight": "__init__ scales words",
    "Resources": "__init__",
    "Scalar": "__init__ constant describe expr origin",
    "Schedule": "__init__",
    "SimulationError": "assertion",
    "Span": "__init__",
    "Tensor": "levels",
    "TensorMap": "encode",
    "TileryError": "locate",
    "TunedFunction": "__init__ options",
}


def current():
    """Each public path, with its parameters in parentheses if it has any, and else ""."""
    found, seen = {}, {}
    roots = {"tilery": tilery, **{f"tilery.{name}": None for name in MODULES}, **GIVEN}
    for path, value in roots.items():
        found.update(_entries(path, value or importlib.import_module(path), seen))
    found.update(_command("command", typer.main.get_command(app)))
    for path, choices in {"command.show.--stage": Stage, "command.cache": CacheAction}.items():
        found.update({f"{path}.{choice.value}": "" for choice in choices})
    variables = re.findall(r'"(TILE(?:RY|LANG)_\w+)"', inspect.getsource(settings))
    return found | {f"environment.{name}": "" for name in variables}


def _entries(path, value, seen):
    if inspect.ismodule(value) or inspect.isclass(value):
        first = seen.setdefault(id(getattr(value, "__all__", value)), path)
        if first != path:
            yield path, f" = {first}"
        elif inspect.ismodule(value):
            yield path, ""
            # `sparse.abs` and its kin are left out of `__all__`, where they would hide built-ins.
            for name in sorted(dir(value) if path == "tilery.sparse" else value.__all__, key=_last):
                yield from _entries(f"{path}.{name}", getattr(value, name), seen)
        else:
            yield from _class(path, value)
    elif isinstance(value, Annotation | Namespace):
        yield path, _parameters(value._function) if value._function else ""
        for name in dir(value) if isinstance(value, Namespace) else ():
            yield from _entries(f"{path}.{name}", getattr(value, name), seen)
    else:
        yield path, _parameters(value) if inspect.isroutine(value) else ""


def _last(name):
    """A thing with two names is listed under the first, so TileLang's and TVM's come last."""
    return name in ("JITKernel", "tvm"), name


def _class(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tilery")]
    hidden = {name for base in ours for name in INTERNAL.get(base.__name__, "").split()}
    is_enum = issubclass(cls, enum.Enum)
    is_made = not (is_enum or "__init__" in hidden) and any(
        {"__init__", "__new__"} & {*vars(b)} for b in ours
    )
    yield path, _parameters(cls) if is_made else ""
    names = {
        name for base in ours for name in (*vars(base), *inspect.get_annotations(base), *_assigned(base))
    }
    names.update(cls.__members__ if is_enum else ())
    for name in sorted(name for name in names - hidden if not name.startswith("_")):
        member = inspect.getattr_static(cls, name, None)
        if inspect.isfunction(member):
            yield f"{path}.{name}", _parameters(member.__get__(cls))
        else:
            is_method = isinstance(member, staticmethod | classmethod)
            yield f"{path}.{name}", _parameters(getattr(cls, name)) if is_method else ""


def _assigned(cls):
    """The attributes that its `__init__` sets."""
    init = vars(cls).get("__init__")
    if init is None or init.__code__.co_filename.startswith("<"):
        return []
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init))))
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stores if ast.unparse(node.value) == "self"]


class _Text(str):
    __repr__ = str.__str__


def _parameters(function):
    def plain(parameter):
        default = parameter.default
        if isinstance(default, enum.Enum):
            default = _Text(default.name)
        elif isinstance(default, str):
            default = str.__str__(default)
        elif not (default in (None, parameter.empty) or isinstance(default, int | float | tuple)):
            default = _Text("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([plain(each) for each in inspect.signature(function).parameters.values()]))


def _command(path, command):
    yield path, ""
    flags = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")]
    yield from ((f"{path}.{flag}", "") for flag in flags)
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{path}.{name}", inner)


def to_text(surface):
    """Paths with no parameters share a line with their siblings, as in `tilery.Target.{arch kind}`."""
    lines, siblings = [], defaultdict(list)
    for path, rest in sorted(surface.items()):
        parent, _, name = path.rpartition(".")
        if rest or not parent:
            lines.append(path + rest)
        else:
            siblings[parent].append(name)
    for parent, names in siblings.items():
        lines += [
            f"{parent}.{{{part}}}" for part in textwrap.wrap(" ".join(names), 80, break_on_hyphens=False)
        ]
    return "".join(f"{line}\n" for line in sorted(lines))


def from_text(text):
    surface = {}
    for line in text.splitlines():
        if group := re.fullmatch(r"([\w.-]+)\.\{(.*)\}", line):
            surface |= {f"{group[1]}.{name}": "" for name in group[2].split()}
        else:
            path, rest = re.fullmatch(r"([\w.]+)(.*)", line).groups()
            surface[path] = rest
    return surface


def broken(listed, now):
    """What a program that keeps to `listed` could no longer do."""
    return [
        f"{path}{rest} is {'now ' + path + now[path] if path in now else 'gone'}"
        for path, rest in listed.items()
        if path not in now or not _serves(now[path], rest)
    ]


def _serves(new, old):
    """Whether every call that the parameters `old` take means the same to `new`."""
    if not (old.startswith("(") and new.startswith("(")):
        return old in ("", new)
    (old_order, old_names, old_defaults, old_stars), (order, names, defaults, stars) = map(_parts, (old, new))
    same_order = all(a in (b, None) for a, b in zip(old_order, order, strict=False))
    # A new position would take what went to `*args`.
    same_count = len(order) == len(old_order) if "*" in old_stars else len(order) >= len(old_order)
    required = {key for key, default in defaults.items() if default is None}
    return (
        same_order
        and same_count
        and old_names <= names
        and old_stars <= stars
        and required <= old_defaults.keys()
        and all(default in (None, defaults.get(key)) for key, default in old_defaults.items())
    )


def _parts(text):
    """The names by position, with None where it has no keyword; the keywords; the defaults; the stars."""
    args = ast.parse(f"def f{text}: ...").body[0].args
    order = [None] * len(args.posonlyargs) + [each.arg for each in args.args]
    keywords = [each.arg for each in args.kwonlyargs]
    values = [None] * (len(order) - len(args.defaults)) + args.defaults + args.kw_defaults
    keys = [name or position for position, name in enumerate(order)] + keywords
    defaults = {key: value and ast.unparse(value) for key, value in zip(keys, values, strict=True)}
    stars = {star for star, given in (("*", args.vararg), ("**", args.kwarg)) if given}
    return order, {*order, *keywords} - {None}, defaults, stars


if __name__ == "__main__":
    if losses := broken(from_text(LISTING.read_text()), surface := current()):
        sys.exit("\n".join(["The listing may only grow, but:", *losses]))
    LISTING.write_text(to_text(surface))
