"""What the simulator says of CUDA lines and of shared memory, in the user's lines and tiles.

No table of lines is stored. It comes from printing the lowered IR again, whose spans are the present ones
even when the kernel came from the cache.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from tilery.abi import Artifact
from tilery.backends.cuda.faults import ASSERTION_PREFIX, INDEX_PREFIX
from tilery.backends.cuda.toolchain import GENERATED_FILE
from tilery.backends.gpu.host.program import Entry, Program
from tilery.errors import Span, remember_lines
from tilery.ir import Buffer, Node, PrimFunc, Stmt
from tilery.ir.traversal import children
from tilery.ptxsim import Counts, Report, SimulationError

if TYPE_CHECKING:
    from tilery.backends.cuda.printer import CudaPrinter


class SourceMap:
    def __init__(self, artifact: Artifact, new_printer: Callable[[], CudaPrinter]) -> None:
        self._artifact, self._new_printer = artifact, new_printer

    @cached_property
    def _bodies(self) -> dict[str, PrimFunc]:
        """By the kernel's name. An export has none, and no Python lines either."""
        definitions = () if self._artifact.is_exported else self._artifact.definitions
        return {each.options.kernel_name: each.body for each in definitions}

    @cached_property
    def _spans(self) -> tuple[Span | None, ...]:
        artifact = self._artifact
        if artifact.edited_file is not None or not self._bodies:
            return ()
        listing = self._new_printer().listing(artifact.definitions)
        return listing.spans if listing.text == artifact.kernel_source else ()

    @cached_property
    def _files(self) -> dict[str, str]:
        return dict(json.loads(Program.of(self._artifact).parts["files"]))

    def _located(self, span: Span) -> Span:
        span = Span(self._files.get(span.file, span.file), span.line)
        if span.file != GENERATED_FILE:
            return span
        return (self._spans[span.line - 1] if span.line <= len(self._spans) else None) or span

    def report(self, report: Report) -> Report:
        remember_lines(GENERATED_FILE, self._artifact.kernel_source)
        by_line: dict[Span, Counts] = {}
        for span, counts in report.by_line.items():
            by_line.setdefault(self._located(span), Counts()).add(counts)
        report.by_line = dict(sorted(by_line.items()))
        return report

    def finding(self, error: SimulationError) -> SimulationError:
        remember_lines(GENERATED_FILE, self._artifact.kernel_source)
        span, failed = error.span and self._located(error.span), error.assertion or ""
        if failed.startswith((ASSERTION_PREFIX, INDEX_PREFIX)):
            kind = "assertion" if failed.startswith(ASSERTION_PREFIX) else "out_of_bounds"
            hint = f"it happened first in {error.message.partition(' fails ')[0]}"
            return SimulationError(failed.removesuffix(": "), kind=kind, span=span, hint=hint)
        related = [(self._located(place), part) for place, part in error.related]
        return SimulationError(error.message, kind=error.kind, hint=error.hint, span=span, related=related)

    def in_tile(self, entry: Entry, byte: int, span: Span) -> str | None:
        """Of the tiles that have this byte at different times, the one that the line uses."""
        from tilery.backends.gpu.shared_memory import placements

        if (func := self._bodies.get(entry.definition.options.kernel_name)) is None:
            return None
        places = {data: place for data, place in placements(func).items() if byte in place}
        used = _memory_used_at(self._located(span), func, None)
        tiles = [data for data in places if data in used] or list(places)
        return " or ".join(f"byte {byte - places[data].start} of {data.name}" for data in tiles) or None


def _memory_used_at(line: Span | None, node: Node, around: Span | None) -> set[Node]:
    if isinstance(node, Buffer):
        return {node.data} if around == line else set()
    around = (isinstance(node, Stmt) and node.span) or around
    return {data for child in children(node) for data in _memory_used_at(line, child, around)}
