"""`T.PersistentTileScheduler`: the tiles of a matrix, dealt out to a fixed number of workers."""

from __future__ import annotations

from typing import Any

from tilery import dtypes
from tilery.language import functions
from tilery.language.allocation import alloc_var
from tilery.language.buffers import Point
from tilery.language.diagnostics import Traced, mistake
from tilery.language.instructions import in_range
from tilery.language.scalars import Scalar, integer, plain, static_flag, static_int
from tilery.language.tracer import current
from tilery.targets import Target

_WHAT = "T.PersistentTileScheduler"


def _state(name: str) -> property:
    return property(lambda self: self._place(name).load())


class PersistentTileScheduler(Traced):
    """Worker `w` takes the tiles `w`, `w + num_workers` and so on.

    Tiles are numbered down panels of `swizzle_size` columns or, without `column_major`, along panels of that
    many rows. `cluster_size` rows count as one, so the caller adds a block's rank to `m_idx * cluster_size`.
    """

    m_idx, n_idx = _state("m_idx"), _state("n_idx")
    linear_idx, current_iter = _state("linear_idx"), _state("current_iter")

    def __init__(
        self,
        num_m_tiles: object,
        num_n_tiles: object,
        num_workers: object = None,
        swizzle_size: object = 1,
        column_major: object = True,
        cluster_size: object = 1,
        stateful: object = True,
        name: str | None = None,
    ) -> None:
        tracer = current(_WHAT)
        self.swizzle_size: Any = plain(in_range(swizzle_size, "swizzle_size", 1, 1 << 30))
        self.cluster_size = static_int(
            Scalar(in_range(cluster_size, "cluster_size", 1, 1 << 30)), "cluster_size"
        )
        if num_workers is None:
            num_workers = max(Target().num_processors // self.cluster_size, 1)
        self.num_workers: Any = plain(in_range(num_workers, "num_workers", 1, 1 << 30))
        self._rows: Any = functions.ceildiv(plain(integer(num_m_tiles, "num_m_tiles")), self.cluster_size)
        self._columns: Any = plain(integer(num_n_tiles, "num_n_tiles"))
        self._is_column_major = static_flag(column_major, "column_major")
        self._places: dict[str, Point] = {}
        if static_flag(stateful, "stateful"):
            owner = name or tracer.suggested_name or "scheduler"
            for part in ("m_idx", "n_idx", "linear_idx", "current_iter"):
                tracer.suggested_name = f"{owner}_{part}"
                self._places[part] = alloc_var(dtypes.int32, init=0).place

    def describe(self) -> str:
        return f"a {_WHAT}"

    def _place(self, part: str) -> Point:
        if not self._places:
            raise mistake(f"this {_WHAT} has no state", "call only coord(), or pass stateful=True")
        return self._places[part]

    def coord(self, tile_id: Any) -> tuple[Any, Any]:
        """The row and the column of a tile. The last panel may be narrower than the others."""
        length, breadth = (
            (self._rows, self._columns) if self._is_column_major else (self._columns, self._rows)
        )
        panel, place = divmod(tile_id, functions.max_(length * self.swizzle_size, 1))
        edge = panel * self.swizzle_size
        along, across = divmod(place, functions.clamp(breadth - edge, 1, self.swizzle_size))
        return (along, edge + across) if self._is_column_major else (edge + across, along)

    def init(self, worker_id: object) -> None:
        self._go_to(worker_id, 0)

    def next_tile(self) -> None:
        self._go_to(self.linear_idx + self.num_workers, self.current_iter + 1)

    def valid(self) -> Any:
        return self.linear_idx < self._rows * self._columns

    def _go_to(self, tile_id: object, iteration: object) -> None:
        self._place("current_iter").store(iteration)
        self._place("linear_idx").store(tile_id)
        for part, index in zip(("m_idx", "n_idx"), self.coord(self.linear_idx), strict=True):
            self._place(part).store(index)
