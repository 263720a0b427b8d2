"""The copies of the Tensor Memory Accelerator, for each rank. Coordinates come innermost first."""

from __future__ import annotations

from tilery.ir.ptx.row import Instruction

MAX_RANK = 5


def _rows(rank: int) -> dict[str, Instruction]:
    names = [f"c{axis}" for axis in range(rank)]
    box = "map: generic, " + ", ".join(f"{name}: b32" for name in names)
    place = "[$map, {" + ", ".join(f"${name}" for name in names) + "}]"
    load = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    store = f"async.bulk.tensor.{rank}d.global.shared::cta"
    return {
        f"tensor_load_{rank}d": Instruction(
            f"tile: shared, {box}, barrier: shared", f"{load} [$tile], {place}, [$barrier];", since=90
        ),
        f"tensor_multicast_{rank}d": Instruction(
            f"tile: shared, {box}, barrier: shared, ranks: b16",
            f"{load}.multicast::cluster [$tile], {place}, [$barrier], $ranks;",
            since=90,
        ),
        f"tensor_store_{rank}d": Instruction(
            f"tile: shared, {box}",
            f"cp.{store}.bulk_group {place}, [$tile];",
            since=90,
            completed_by="bulk_wait",
        ),
        f"tensor_add_{rank}d": Instruction(
            f"tile: shared, {box}",
            f"cp.reduce.{store}.add.bulk_group {place}, [$tile];",
            since=90,
            completed_by="bulk_wait",
        ),
    }


ROWS = {name: row for rank in range(1, MAX_RANK + 1) for name, row in _rows(rank).items()}
