"""Give a layout to every fragment, and to every loop that uses one.

Products have seeded some. Those spread through loops and reductions, largest loop first, and where
nothing is left to spread, the largest open loop takes the layout that suits its memory accesses.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilery.backends.gpu.tiles.runs import natural_layout, preferred_order, scattered_bytes
from tilery.backends.gpu.tiles.uses import Use, fit, pulled, pushed
from tilery.backends.gpu.tiles.work import Fold, Fragments, Loop, Work
from tilery.ir import Buffer, Reduce, Scope, build
from tilery.ir.effects import accesses
from tilery.layout.blocked import blocked
from tilery.layout.threads import Digit, ThreadLayout

# A fragment may take this many registers for the sake of one loop, whatever its fair share.
_AFFORDABLE_REGISTERS = 64
# A byte of global memory in a mostly wasted sector, against one that passes through shared memory.
_SCATTER_COST = 4


def infer_layouts(works: Sequence[Work], fragments: Fragments) -> None:
    _Inference(works, fragments).run()


def misfits(loop: Loop, layout: ThreadLayout | None, fragments: Fragments) -> list[Buffer]:
    """The fragments with a layout whose elements are not where the iterations in `layout` run."""
    threads = loop.place.site.group.count
    return [
        fragment
        for fragment, uses in loop.uses.items()
        if (held := fragments.layouts.get(fragment))
        and not (layout and all(fit(use, layout, held, threads) for use in uses))
    ]


def fitting_layout(uses: Sequence[Use], loop: ThreadLayout, threads: int) -> ThreadLayout | None:
    """A layout for a fragment that suits all of its `uses` in one loop."""
    fair_share = math.prod(build.static_ints(uses[0].fragment.shape)) / threads
    most = max(_AFFORDABLE_REGISTERS, loop.register_count, 2 * fair_share)
    for use in uses:
        held = pushed(use, loop)
        if held and held.register_count <= most and all(fit(each, loop, held, threads) for each in uses):
            return held
    return None


def _scopes(loop: Loop) -> set[Scope]:
    return {access.buffer.scope for access in accesses(loop.body)}


class _Inference:
    def __init__(self, works: Sequence[Work], fragments: Fragments) -> None:
        self._fragments, self._layouts = fragments, fragments.layouts
        self._works = works
        self._folds = [work for work in works if isinstance(work, Fold)]
        self._results = {fold.dst for fold in self._folds if isinstance(fold.op, Reduce)}
        loops = [work for work in works if isinstance(work, Loop) and work.uses and work.size]
        self._open = sorted(
            (loop for loop in loops if any(use.elements is not None for use in self._uses(loop))),
            key=lambda loop: (-loop.size, not loop.is_pinned, Scope.GLOBAL not in _scopes(loop)),
        )

    def run(self) -> None:
        while self._open or self._folds:
            for fold in [fold for fold in self._folds if fold.src in self._layouts]:
                self._folds.remove(fold)
                self._layouts.setdefault(fold.dst, self._layouts[fold.src].without(fold.op.axis))
            ready = [loop for loop in self._open if self._layouts.keys() >= self._results & {*loop.uses}]
            led = (loop for loop in ready if any(use.tells_iteration for use in self._known(loop)))
            if loop := next(led, None) or next(iter(ready), None):
                self._settle(loop)
            elif self._folds:
                self._default(self._folds[0].src, self._folds[0].place.site.group.count)
        for work in self._works:
            for fragment in work.uses if isinstance(work, Loop) else ():
                self._default(fragment, work.place.site.group.count)

    def _uses(self, loop: Loop) -> list[Use]:
        return [use for uses in loop.uses.values() for use in uses]

    def _known(self, loop: Loop) -> list[Use]:
        return [use for use in self._uses(loop) if use.fragment in self._layouts and use.elements is not None]

    def _default(self, fragment: Buffer, threads: int) -> None:
        if fragment not in self._layouts:
            shape = build.static_ints(fragment.shape)
            self._layouts[fragment] = blocked(shape, threads, range(len(shape))[::-1])

    def _settle(self, loop: Loop) -> None:
        self._open.remove(loop)
        loop.layout = layout = self._choose(loop)
        for fragment, uses in loop.uses.items():
            if fragment not in self._layouts and (
                held := fitting_layout(uses, layout, loop.place.site.group.count)
            ):
                self._layouts[fragment] = held

    def _choose(self, loop: Loop) -> ThreadLayout:
        assert loop.shape is not None
        threads = loop.place.site.group.count
        if loop.is_pinned:
            return ThreadLayout(
                loop.shape, (Digit(threads, 0, 1),), (Digit(-(-loop.size // threads), 0, threads),)
            )
        order, width = preferred_order(loop, self._fragments.memory)

        def cost(layout: ThreadLayout) -> int:
            moved = misfits(loop, layout, self._fragments)
            moved_bytes = sum(math.prod(self._layouts[each].shape) * each.dtype.bytes for each in moved)
            return moved_bytes + (_SCATTER_COST * scattered_bytes(loop, layout, order[0]) if order else 0)

        candidates = []
        for use in sorted(self._known(loop), key=lambda use: (not use.tells_iteration, not use.writes)):
            layout = pulled(use, self._layouts[use.fragment], (order[0] if order else 0, width))
            if layout and (use.tells_iteration or self._is_efficient(loop, layout, order[0])):
                if not cost(layout):
                    return layout
                candidates.append(layout)
        return min([*candidates, natural_layout(loop, order, width)], key=cost)

    def _is_efficient(self, loop: Loop, layout: ThreadLayout, row_axis: int) -> bool:
        """Whether a layout that only a broadcast operand asks for keeps the threads busy and coalesced."""
        share = -(-loop.size // loop.place.site.group.count)
        coalesces = not layout.threads or layout.threads[0].axis == row_axis
        return layout.register_count <= 2 * share and (coalesces or _scopes(loop) <= {Scope.FRAGMENT})
