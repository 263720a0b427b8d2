"""The layout that a tile gets when no instruction asks for another."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from tilery.layout.threads import Digit, ThreadLayout

# Threads side by side on one row. That many coalesce fully, and no more can be reached by shuffles.
ROW_THREADS = 32


def blocked(
    shape: tuple[int, ...], threads: int, order: Sequence[int], width: int = 1, row_threads: int = ROW_THREADS
) -> ThreadLayout:
    """Neighbouring threads hold neighbouring runs of `width` elements. `order` has the fastest axis first."""
    widths = [width if position == 0 else 1 for position in range(len(order))]
    runs = [-(-shape[axis] // run) for axis, run in zip(order, widths, strict=True)]
    spread = _spread(tuple(runs), threads, width, row_threads)[1]
    by_thread = [Digit(n, axis, run) for axis, n, run in zip(order, spread, widths, strict=True)]
    by_register = [
        Digit(-(-extent // n), axis, n * run)
        for axis, extent, n, run in zip(order, runs, spread, widths, strict=True)
    ]
    return ThreadLayout(
        shape, tuple(by_thread), (*[Digit(width, axis, 1) for axis in order[:1]], *by_register)
    )


def thread_counts(extent: int, threads: int) -> list[int]:
    """The numbers of threads that are worth trying along an axis: powers of two first."""
    powers = [1 << power for power in range(threads.bit_length()) if 1 << power < 2 * extent]
    exact = [n for n in range(1, min(extent, threads) + 1) if extent % n == 0 or threads % n == 0]
    return list(dict.fromkeys(powers + exact + [min(extent, threads)]))


@lru_cache(maxsize=1024)
def _spread(
    extents: tuple[int, ...], threads: int, width: int = 0, row_threads: int = 0
) -> tuple[int, tuple[int, ...]]:
    """The registers that it takes, and the threads along each axis. With a `width`, the first is the row."""
    if not extents:
        return 1, ()

    def cost(choice: tuple[int, tuple[int, ...]]) -> tuple[float, int]:
        registers, (count, *_) = choice
        penalty = 1.3 if count & (count - 1) else 1  # no shuffle reaches them
        if width and count < min(extents[0], threads, 8):
            penalty *= 1.1 if count * width >= 16 else 2  # part of a cache line, or even of a sector
        return registers * penalty, abs(count - row_threads) if width else -count

    choices = []
    for count in thread_counts(extents[0], threads):
        registers, rest = _spread(extents[1:], threads // count)
        choices.append((registers * -(-extents[0] // count), (count, *rest)))
    return min(choices, key=cost)
