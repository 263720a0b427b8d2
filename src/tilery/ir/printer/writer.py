"""The lines of a script, and the Python names in scope at its end."""

from __future__ import annotations

import keyword
import unicodedata
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tilery.dtypes import DType
from tilery.ir.nodes import Buffer, PointerType, Type, Var

INDENT = "    "


def identifier(name: str) -> str:
    """The nearest name that Python accepts and leaves as it is."""
    name = "".join(c if f"_{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", name))
    # Two leading underscores are for Python's names and the front end's.
    if not name.isidentifier() or name.startswith("__"):
        name = unicodedata.normalize("NFKC", f"v{name}")
    return f"{name}_" if keyword.iskeyword(name) else name


def quoted(text: str) -> str:
    literal = repr(str(text))
    return literal if '"' in text else f'"{literal[1:-1]}"'


def dtype_text(dtype: DType) -> str:
    return f"T.{dtype}" if dtype.lanes == 1 else quoted(dtype)


def type_text(ty: Type) -> str:
    if isinstance(ty, PointerType):
        return f"T.ir.pointer({dtype_text(ty.element.dtype)}, {quoted(ty.storage_scope)})"
    return dtype_text(ty.dtype)


def tuple_text(items: Iterable[str]) -> str:
    parts = list(items)
    return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"


def call_text(function: str, *args: object, **options: object) -> str:
    """Options that are None are left out."""
    given = (f"{name}={value}" for name, value in options.items() if value is not None)
    return f"{function}({', '.join([*map(str, args), *given])})"


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: ChainMap[Var | Buffer, str] = ChainMap()
        # The buffer that introduced each memory.
        self.owners: dict[Var, Buffer] = {}
        # Buffers that are written as a T.alloc_var, without indices.
        self.variables: set[Buffer] = set()
        # Names of `Symbol`s, which the front end treats as other than plain values.
        self.symbols: set[str] = set()
        self._taken: ChainMap[str, None] = ChainMap({"T": None})
        self._suffixes: ChainMap[str, int] = ChainMap()
        self._depth = 0

    def line(self, text: str) -> None:
        self.lines.append(INDENT * self._depth + text if text else "")

    def fresh(self, wanted: str) -> str:
        """A name that hides no other, until the end of this scope."""
        name = base = identifier(wanted)
        while name in self._taken:
            self._suffixes[base] = self._suffixes.get(base, 0) + 1
            name = f"{base.rstrip('_')}_{self._suffixes[base]}"
        self._taken[name] = None
        self.symbols.discard(name)
        return name

    def define(self, node: Var | Buffer) -> str:
        name = self.names[node] = self.fresh(node.name)
        if isinstance(node, Buffer) and node.data not in self.names:
            self.owners.setdefault(node.data, node)
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self.names, self._taken, self._suffixes
        self.names, self._taken, self._suffixes = (
            outer[0].new_child(),
            outer[1].new_child(),
            outer[2].new_child(),
        )
        yield
        self.names, self._taken, self._suffixes = outer

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        count = len(self.lines)
        self._depth += 1
        with self.scope():
            yield
        if len(self.lines) == count:
            self.line("pass")
        self._depth -= 1
