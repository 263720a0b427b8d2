"""The launch plan of a GPU's export, as `plan.json` holds it. A CPU's is compiled into its library.

The grids and scratch tensors must be those that the binary was built for. Another release, or another
device, may schedule the same program differently, so the plan is stored rather than made again.

It is the cache's table, with classes and fields named so that later releases can go on reading it.
"""

from __future__ import annotations

import dataclasses
import json
from enum import Enum
from typing import Any

from tilery import ir
from tilery.abi.plan import AllocateOutput, CheckSize, Dispatch, Plan, ReadSize, Require
from tilery.cache.codec import Encoder, decode

NAME = "plan.json"

_STEPS = {
    "Plan": Plan,
    "AllocateOutput": AllocateOutput,
    "CheckSize": CheckSize,
    "Dispatch": Dispatch,
    "ReadSize": ReadSize,
    "Require": Require,
}


def to_text(plan: Plan) -> str:
    """A row refers to earlier ones by their numbers, and the last is the plan."""
    encoder = Encoder()
    encoder.add(plan)
    rows = map(_named, encoder.rows, encoder.values)
    return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"


def _named(row: tuple[Any, ...], value: Any) -> Any:
    if isinstance(value, Enum):
        return {"class": type(value).__name__, "value": row[1]}
    if dataclasses.is_dataclass(value) and ":" in row[0]:
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return {"class": type(value).__name__, **dict(zip(names, row[1:], strict=True))}
    return row


def from_text(text: str) -> Plan:
    values: list[Any] = []
    for row in json.loads(text):
        if isinstance(row, dict):
            name = row.pop("class")
            cls = _STEPS.get(name) or getattr(ir, name)
            values.append(cls(**{field: values[number] for field, number in row.items()}))
        else:
            decode([row], values)
    if not isinstance(plan := values[-1], Plan):
        raise TypeError(f"{NAME} ends with a {type(plan).__name__}")
    return plan
