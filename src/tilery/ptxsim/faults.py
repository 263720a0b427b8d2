"""The error that ends a simulation."""

from __future__ import annotations

from collections.abc import Sequence

from tilery.errors import KernelError, Span


class SimulationError(KernelError):
    """A fault in a simulated kernel.

    `kind` is "race", "out_of_bounds", "misaligned", "uninitialized", "deadlock", "unsupported", or
    "assertion" for a `trap`. `related` holds the other lines involved, each with the part that it played.
    """

    assertion: str | None = None
    """The text of the `assert` that failed."""

    def __init__(
        self,
        message: str,
        *,
        kind: str,
        hint: str | None = None,
        span: Span | None = None,
        related: Sequence[tuple[Span, str]] = (),
    ) -> None:
        super().__init__(message, kind=kind, hint=hint, span=span)
        self.related = tuple(related)
        self._quotes = [
            f"{place}: {part}" + (f"\n    {place.text}" if place.text else "") for place, part in related
        ]

    def __str__(self) -> str:
        hint = f"\nhint: {self.hint}" if self.hint else ""
        return "\n".join([super().__str__().removesuffix(hint), *self._quotes]) + hint


def unsupported(message: str, span: Span | None = None) -> SimulationError:
    hint = "the simulator runs the instructions that docs/simulator.md lists"
    return SimulationError(message, kind="unsupported", hint=hint, span=span)
