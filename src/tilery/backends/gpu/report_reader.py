"""The host's half of `reports`: print the lines of a launch in order, and raise its fault."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.backends.executor import assertion_error
from tilery.backends.gpu.reports import FAULT_SITE, FAULTED, HEADER_WORDS, USED, Site, sites_of
from tilery.backends.number_text import float_text
from tilery.dtypes import DType
from tilery.errors import KernelError, Span, TileryWarning
from tilery.ir import Buffer, PrimFunc, build


class _Line(NamedTuple):
    moment: tuple[Any, ...]  # the block, and the step that its threads were at
    label: tuple[Any, ...]  # the values that say where the line comes from
    thread: int
    is_shared_out: bool
    text: str


class Reports:
    """What one launch can report.

    Pass it an int32 buffer of `words` elements, with zeros in the first `HEADER_WORDS`, as its last array.
    """

    def __init__(self, sites: dict[int, Site], words: int) -> None:
        self._sites = sites
        self.words = words

    @staticmethod
    def of(lowered: PrimFunc) -> Reports | None:
        """None for a launch that takes no such buffer."""
        buffer = lowered.params[-1] if lowered.params else None
        if not isinstance(buffer, Buffer) or not (sites := sites_of(lowered)):
            return None
        return Reports(sites, math.prod(build.static_ints(buffer.shape)))

    def to_json(self) -> Any:
        """For a stored program, which holds no IR."""
        return {"words": self.words, "sites": [[number, *site] for number, site in self._sites.items()]}

    @staticmethod
    def from_json(stored: Any) -> Reports:
        sites = {
            number: Site(kind, tuple(texts), tuple(types), tuple(path), is_shared_out, span and Span(*span))
            for number, kind, texts, types, path, is_shared_out, span in stored["sites"]
        }
        return Reports(sites, stored["words"])

    def deliver(self, read: Callable[[int], NDArray[np.int32]]) -> None:
        """Call this after the launch. `read(n)` gives the first `n` words of the buffer."""
        header = read(HEADER_WORDS)
        if header[USED]:
            fits = 0 < header[USED] <= self.words - HEADER_WORDS
            self._print(read(HEADER_WORDS + int(header[USED]) if fits else self.words)[HEADER_WORDS:])
            if not fits:
                message = f"a launch printed more than fits in {self.words >> 18} MiB, so lines are missing"
                warnings.warn(message, TileryWarning, stacklevel=2)
        if header[FAULTED]:
            site = self._sites.get(int(header[FAULT_SITE]), Site("assertion", ("",)))
            if site.kind == "assertion":
                raise assertion_error(site.texts[0], site.span)
            raise KernelError(site.texts[0], kind=site.kind, span=site.span)

    def _print(self, words: NDArray[np.int32]) -> None:
        # The sort is stable, and each thread's records lie in the order in which it made them.
        lines = sorted(
            self._lines(words), key=lambda line: (line.moment, line.label * line.is_shared_out, line.thread)
        )
        speakers: dict[tuple[Any, ...], int] = {}
        for line in lines:
            if speakers.setdefault((line.moment, line.label), line.thread) == line.thread:
                sys.stdout.write(line.text)
        sys.stdout.flush()

    def _lines(self, words: NDArray[np.int32]) -> Iterator[_Line]:
        at = 0
        while at < len(words) and (site := self._sites.get(int(words[at]))):
            record, at = words[at : at + site.words], at + site.words
            if len(record) < site.words or site.kind != "print":
                return
            _, *block, thread = record[:5].tolist()
            counts = record[5 : 5 + site.loops].tolist()
            values = list(_values(record[5 + site.loops :], site))
            text = site.texts[0] + "".join(
                (float_text(float(value), DType(dtype)) if DType(dtype).is_float else str(value)) + after
                for value, dtype, after in zip(values, site.dtypes, site.texts[1:], strict=True)
            )
            labelled = next((count for count, each in enumerate(site.texts) if "]" in each), 0)
            steps = [step for pair in zip(site.path, [*counts, 0], strict=True) for step in pair]
            yield _Line((*block, *steps), tuple(values[:labelled]), thread, site.is_shared_out, f"{text}\n")


def _values(words: NDArray[np.int32], site: Site) -> Iterator[Any]:
    data, at = words.tobytes(), 0
    for dtype in map(DType, site.dtypes):
        yield np.frombuffer(data, dtype.numpy, 1, at)[0]
        at += max(dtype.bytes, 4)
