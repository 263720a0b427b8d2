"""`T.use_swizzle`: blocks that start together work on tiles that share rows and columns."""

from __future__ import annotations

from dataclasses import replace

from tilery.backends.gpu.groups import launch_of, with_launch
from tilery.ir import Bind, Expr, PrimFunc, build
from tilery.ir.traversal import free_vars


def order_blocks(func: PrimFunc) -> PrimFunc:
    """Walk the grid in panels of rows, column by column, so that more operands stay in the L2 cache.

    Before:  blocks start in the order (0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (2, 1)
    After:   with panels of 2 rows, in the order (0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)
    """
    launch = launch_of(func)
    if launch.panel_size < 2 or len(launch.grid) < 2 or launch.cluster != (1, 1, 1):
        return func
    if not free_vars(launch.grid).keys() <= set(func.params) | free_vars(tuple(func.params)).keys():
        return func
    along, across = (0, 1) if launch.panel_order == "row" else (1, 0)
    length, breadth = launch.grid[along], launch.grid[across]
    binds = []

    def named(name: str, value: Expr) -> Expr:
        binds.append(Bind(var := build.var(name), value, span=launch.span))
        return var

    def within(value: Expr, extent: Expr) -> Expr:  # It is so already, but the analyser cannot tell.
        return build.call("max", build.call("min", value, build.call("sub", extent, 1)), 0)

    x, y = build.var("block_x"), build.var("block_y")
    order = named("order", build.call("add", build.call("mul", y, launch.grid[0]), x))
    per_panel = build.call("mul", length, launch.panel_size)
    start = named(
        "panel_start", build.call("mul", build.call("truncdiv", order, per_panel), launch.panel_size)
    )
    rest = build.call("max", build.call("sub", breadth, start), 1)
    width = named("panel_width", build.call("min", rest, launch.panel_size))
    place = named("in_panel", build.call("truncmod", order, per_panel))
    for axis, value in (
        (along, build.call("truncdiv", place, width)),
        (across, build.call("add", start, build.call("truncmod", place, width))),
    ):
        binds.append(Bind(launch.block_vars[axis], within(value, launch.grid[axis]), span=launch.span))
    block_vars = (x, y, *launch.block_vars[2:])
    return with_launch(
        func, replace(launch, block_vars=block_vars, body=(*binds, *launch.body), panel_size=0)
    )
