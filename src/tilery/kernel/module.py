"""`IRModule`: functions by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tilery.errors import CompileError
from tilery.ir import PrimFunc


class IRModule(Mapping[str, PrimFunc]):
    """Compiling one compiles its "main", or its only function."""

    def __init__(self, functions: Mapping[str, PrimFunc] | None = None) -> None:
        self._functions = dict(functions or {})
        for name, func in self._functions.items():
            if not isinstance(func, PrimFunc):
                raise CompileError(
                    f"{name!r} of an IRModule must be a prim_func, but is of type {type(func).__name__}",
                    hint="decorate the function with @T.prim_func",
                )

    @staticmethod
    def from_expr(func: PrimFunc) -> IRModule:
        return IRModule({"main": func})

    def __getitem__(self, name: str) -> PrimFunc:
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def __repr__(self) -> str:
        return f"<IRModule of {', '.join(self) or 'nothing'}>"

    def entry(self) -> PrimFunc:
        if len(self) == 1:
            return next(iter(self.values()))
        if "main" not in self:
            raise CompileError(
                f'{self!r} has no function called "main"', hint='name the function to compile "main"'
            )
        return self["main"]

    def script(self) -> str:
        return "\n\n".join(func.script() for func in self.values())
