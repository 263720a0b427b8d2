"""What the simulator says of CUDA lines and numbered arguments, in the user's lines and names.

No table of lines is stored. It comes from printing the lowered IR again, whose spans are the present ones
even when the kernel came from the cache.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from tilery.abi import Artifact
from tilery.backends.cuda.faults import ASSERTION_PREFIX, INDEX_PREFIX
from tilery.backends.cuda.toolchain import GENERATED_FILE
from tilery.backends.gpu.host.program import Entry
from tilery.errors import Span, remember_lines
from tilery.ir import Buffer, Node, PrimFunc, Stmt
from tilery.ir.traversal import children
from tilery.ptxsim import Counts, Report, SimulationError

if TYPE_CHECKING:
    from tilery.backends.cuda.printer import CudaPrinter

_ARGUMENTS = re.compile(r"\bargument (\d+(?: and \d+)*)")
_SHARED_BYTE = re.compile(r"byte (\d+) of dynamic shared memory(?!, which)")
_FAILED_CHECK = re.compile(r"(.*?) fails an assert: (.*)", re.DOTALL)


class SourceMap:
    def __init__(self, artifact: Artifact, new_printer: Callable[[], CudaPrinter]) -> None:
        self._artifact, self._new_printer = artifact, new_printer

    @cached_property
    def _bodies(self) -> dict[str, PrimFunc]:
        """By the kernel's name. An export has none."""
        return {each.options.kernel_name: each.body for each in self._artifact.definitions if each.body}

    @cached_property
    def _spans(self) -> tuple[Span | None, ...]:
        artifact = self._artifact
        if artifact.edited_file is not None or not self._bodies:
            return ()
        listing = self._new_printer().listing(artifact.definitions)
        return listing.spans if listing.text == artifact.kernel_source else ()

    def _located(self, span: Span) -> Span:
        if span.file != GENERATED_FILE:
            return span
        return (self._spans[span.line - 1] if span.line <= len(self._spans) else None) or span

    def report(self, report: Report) -> Report:
        by_line: dict[Span, Counts] = {}
        for span, counts in report.by_line.items():
            by_line.setdefault(self._located(span), Counts()).add(counts)
        report.by_line = dict(sorted(by_line.items()))
        return report

    def finding(self, error: SimulationError, entry: Entry) -> SimulationError:
        remember_lines(GENERATED_FILE, self._artifact.kernel_source)
        span = error.span and self._located(error.span)
        if failed := _FAILED_CHECK.fullmatch(error.message):
            thread, message = failed.groups()
            if message.startswith((ASSERTION_PREFIX, INDEX_PREFIX)):
                kind = "assertion" if message.startswith(ASSERTION_PREFIX) else "out_of_bounds"
                hint = f"it happened first in {thread}"
                return SimulationError(message.removesuffix(": "), kind=kind, span=span, hint=hint)

        def named(text: str) -> str:
            def arguments(found: re.Match[str]) -> str:
                return " and ".join(entry.parameters[int(n)].name for n in found[1].split(" and "))

            text = _ARGUMENTS.sub(arguments, text)
            return _SHARED_BYTE.sub(lambda found: self._in_tile(int(found[1]), entry, span) or found[0], text)

        related = [(self._located(place), named(part)) for place, part in error.related]
        return SimulationError(
            named(error.message), kind=error.kind, hint=error.hint, span=span, related=related
        )

    def _in_tile(self, byte: int, entry: Entry, span: Span | None) -> str | None:
        """Of the tiles that have this byte at different times, the one that the line uses."""
        from tilery.backends.gpu.shared_memory import placements

        func = self._bodies.get(entry.definition.options.kernel_name)
        places = {data: place for data, place in (placements(func) if func else {}).items() if byte in place}
        if func is None or not places:
            return None
        used = _memory_used_at(span, func, None)
        tiles = [data for data in places if data in used] or list(places)
        return " or ".join(f"byte {byte - places[data].start} of {data.name}" for data in tiles)


def _memory_used_at(line: Span | None, node: Node, around: Span | None) -> set[Node]:
    if isinstance(node, Buffer):
        return {node.data} if around == line else set()
    around = (isinstance(node, Stmt) and node.span) or around
    return {data for child in children(node) for data in _memory_used_at(line, child, around)}
