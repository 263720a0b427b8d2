"""Runs the blocks of a cluster together, until all have ended or none can go on.

Blocks and roles take turns, statement by statement. Within one, the task that is furthest behind runs
first, so threads that parted meet again as soon as they can, and get ahead only while the others wait.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilery.backends.interpreter import access
from tilery.backends.interpreter.concurrent import instructions, mbarriers, transfers
from tilery.backends.interpreter.concurrent.clocks import joined
from tilery.backends.interpreter.concurrent.survey import Site, Survey
from tilery.backends.interpreter.concurrent.tasks import Frame, Task
from tilery.backends.interpreter.concurrent.team import Cluster, Member, Wait, thread_names
from tilery.backends.interpreter.concurrent.watch import Watch, check_exit
from tilery.backends.interpreter.independence import PER_THREAD
from tilery.backends.interpreter.races import ACQUIRES, RELEASES
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.statements import execute
from tilery.backends.interpreter.values import Lanes, Ramp, Shape, mask_of, row_major_strides
from tilery.errors import KernelError, TileryError, quote
from tilery.ir import build, nodes
from tilery.ir.effects import memory_written
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Buffer, Launch, Scope, Stmt, Var
from tilery.ir.traversal import walk
from tilery.ir.waits import is_polling, only_waits, waits_for_blocks
from tilery.ir.warps import WARP_SIZE, is_across_threads

_CONTROL = (nodes.If, nodes.For, nodes.While, nodes.Section, nodes.Break, nodes.Continue)
# A loop of a thread-level launch may spin on memory, so it goes last after this many iterations.
_SPINS = 64
_POLLS = 4
_MOST_LISTED = 8


def _whole_warps(threads: Array) -> Array:
    warps = np.arange(len(threads)) // WARP_SIZE
    return np.isin(warps, warps[threads])


class _Running(NamedTuple):
    cluster: Cluster
    tasks: dict[Member, list[Task]]
    watches: list[Watch]  # of global memory


class Scheduler:
    def __init__(self, launch: Launch, host: Block, threads: Lanes) -> None:
        self._launch, self._host, self._threads = launch, host, threads
        self._sites = Survey(launch, host, threads).sites
        self._stops: dict[int, Var] = {}
        self._time = 1
        products = [node for node in walk(launch) if isinstance(node, nodes.Gemm) and node.is_async]
        self._in_products = {each.buffer.data for node in products for each in (node.a, node.b, node.c)}
        host.run.instruction = instructions.run
        self._polls = {
            id(node): only_waits(node)
            for node in walk(launch)
            if isinstance(node, nodes.While) and is_polling(node)
        }
        self._in_idle_loops = {
            id(part) for node in walk(launch) if self._polls.get(id(node)) for part in walk(node)
        }
        self._may_wait_for_others = bool(self._polls) or waits_for_blocks(launch) is not None
        self._changes = self._rounds = 0  # the statements run outside idle loops; the turns of the grid
        self._waiting: dict[int, _Running] = {}
        self._written = memory_written(launch)
        self._watches = self._new_watches()

    def _new_watches(self) -> list[Watch]:
        watches: dict[int, Watch] = {}
        for view in self._host.views.values():
            if view.buffer.data in self._written:
                history = view.storage.history
                history = history.between_clusters if isinstance(history, Watch) else history
                watches.setdefault(id(view.storage), Watch(view, between_clusters=history))
        return list(watches.values())

    def run(self, number: int, position: Shape) -> None:
        """Run the cluster at `position` in the grid of clusters, until it ends or waits for another."""
        cluster = Cluster(self._launch, self._time)
        tasks = {member: [self._start(member, position)] for member in cluster.members}
        self._waiting[number] = _Running(cluster, tasks, self._watches)
        self._resume(number)
        if number in self._waiting:  # Its times overlap those of the next, so it keeps its own records.
            self._watches = self._new_watches()
        self._time += cluster.clocks.now

    def finish(self) -> None:
        """Give turns to the clusters that wait, until all have ended."""
        grid = self._host.run.grid
        everyone = grid.count * self._host.run.cluster_size * math.prod(self._launch.threads)
        while self._waiting:
            self._rounds += 1
            if grid.arrivals == everyone:
                grid.open_barrier()
                for running in self._waiting.values():
                    running.cluster.clocks.meet(np.arange(len(running.cluster.clocks.known)))
            has_moved = [self._resume(number) for number in list(self._waiting)]
            if not any(has_moved) and not any(map(self._release_in, self._waiting)):
                grid.enter(number := next(iter(self._waiting)))
                raise self._deadlock(self._waiting[number].tasks)

    def _enter(self, number: int) -> _Running:
        self._host.run.grid.enter(number)
        for watch in self._waiting[number].watches:
            watch.view.storage.history = watch
        return self._waiting[number]

    def _release_in(self, number: int) -> bool:
        return self._release_one(self._enter(number).tasks)

    def _resume(self, number: int) -> bool:
        """Say whether anything moved."""
        (cluster, tasks, _), has_ever_moved = self._enter(number), False
        while tasks:
            has_moved = [self._take_turn(member, each) for member, each in tasks.items()]
            for member in [member for member, each in tasks.items() if not each]:
                del tasks[member]
            if tasks and not any(has_moved):
                if self._may_wait_for_others:
                    return has_ever_moved
                if not self._release_one(tasks):
                    raise self._deadlock(tasks)
            has_ever_moved = True
        for transfer in list(cluster.transfers):
            transfer.land(transfer.member.event(transfer.span))
        del self._waiting[number]
        return True

    def _start(self, member: Member, position: Shape) -> Task:
        launch, block = self._launch, self._host.fork()
        block.member, block.rank = member, member.rank
        within = np.unravel_index(member.rank, launch.cluster[::-1])[::-1]
        for var, first, size, place in zip(launch.block_vars, position, launch.cluster, within, strict=False):
            block.values[var] = Ramp(first * size + int(place), var.dtype)
        frame = Frame(launch, launch.body, 0, 0, len(block.values), len(block.views))
        return Task(block, self._threads, [frame])

    def _take_turn(self, member: Member, tasks: list[Task]) -> bool:
        """Move one task of each role by one statement, and say whether any moved or ended."""
        count, served = len(tasks), set()
        self._tidy(member, tasks)
        has_moved = len(tasks) < count
        for task in sorted(tasks, key=lambda task: task.demotions):
            site = self._sites.get(id(task.statement))
            role = site.role if site else 0
            if role not in served and self._move(member, task, tasks):
                served.add(role)
                has_moved = True
                self._note_spin(member, task, tasks)
        return has_moved

    def _note_spin(self, member: Member, task: Task, tasks: list[Task]) -> None:
        frame = task.frames[-1]
        repeats = isinstance(frame.owner, nodes.While) and frame.index == 0
        if repeats and frame.turn % _SPINS == _SPINS - 1 and member.cluster.is_thread_level:
            task.demotions = 1 + max(each.demotions for each in tasks)

    def _rest(self, task: Task, loop: Stmt) -> None:
        """Every few iterations, a polling loop lets the others run. An idle one waits for a change."""
        frame = task.frames[-1]
        if frame.owner is not loop or frame.index or frame.turn % _POLLS != _POLLS - 1:
            return
        changes, rounds, is_idle = task.changes_seen, self._rounds, self._polls[id(loop)]
        task.changes_seen = self._changes
        task.wait = Wait(
            lambda waiting: waiting & (self._changes != changes if is_idle else self._rounds != rounds),
            lambda _: "a flag that nobody is left to change",
            is_likely_cause=True,
            advances=False,
        )

    def _tidy(self, member: Member, tasks: list[Task]) -> None:
        """Drop the tasks that have ended, order the others, and merge those that are at one place."""
        for task in [each for each in tasks if each.is_done]:
            tasks.remove(task)
            member.exited |= task.threads
            if not tasks and member.cluster.is_thread_level:
                mbarriers.check_drained(member)
                check_exit(member)
        if len(tasks) > 1:
            tasks.sort(key=lambda task: (task.place, task.wait is None))
            for at in range(len(tasks) - 1, 0, -1):
                if tasks[at - 1].wait is None and tasks[at - 1].place == tasks[at].place:
                    tasks[at - 1].merge(tasks.pop(at))

    def _awaited(self, task: Task, tasks: list[Task]) -> Task | None:
        """A task that is behind `task`, and whose threads should run its statement in lockstep with it."""
        site = self._sites.get(id(task.statement))
        if site is None or not site.gathers:
            return None
        behind = [each for each in tasks if each is not task and each.place <= task.place]
        return next(
            (
                each
                for each in behind
                if (each.threads & site.threads).any() and not each.is_in_other_arm(task)
            ),
            None,
        )

    def _awaited_lanes(self, task: Task, tasks: list[Task]) -> Array:
        """If `task` is at a warp operation: the other threads of its warps that may yet come to it."""
        node, behind = task.statement, np.zeros_like(task.threads)
        if isinstance(node, nodes.Bind) and is_across_threads(node.value):
            for each in tasks:
                if each is not task and each.place <= task.place and not each.is_in_other_arm(task):
                    behind |= each.threads
        return behind & _whole_warps(task.threads)

    def _release_one(self, tasks: dict[Member, list[Task]]) -> bool:
        """With nothing else to run, let some threads go ahead of others that might never join them."""
        for member, each in tasks.items():
            for task in each:
                site = self._sites.get(id(task.statement))
                if task.wait is None and site is not None and not (site.is_divided and site.is_certain):
                    return self._move(member, task, each, is_forced=True)
        return False

    def _move(self, member: Member, task: Task, tasks: list[Task], is_forced: bool = False) -> bool:
        if task.wait is None and len(tasks) > 1 and not is_forced and self._awaited(task, tasks):
            return False
        if self._launch.thread_level and len(tasks) > 1 and (late := self._awaited_lanes(task, tasks)).any():
            if not (free := task.threads & ~_whole_warps(late)).any():
                return False
            tasks.append(task.split(mask_of(free)))
        node = task.statement
        site = self._sites.get(id(node))
        member.running, member.in_role = task.threads, site is not None and site.role != 0
        task.block.span = task.span
        try:
            return (
                self._step(member, task, tasks, node, site) if task.wait is None else self._poll(task, tasks)
            )
        except TileryError as error:
            error.locate(task.block.span)
            if isinstance(error, KernelError) and error.kind != "race" and member.suffix:
                error.message += f" (at rank {member.rank})"
            raise

    def _poll(self, task: Task, tasks: list[Task]) -> bool:
        assert task.wait is not None
        passing = task.wait.poll(task.threads)
        if not passing.any():
            return False
        if (task.threads & ~passing).any():
            tasks.append(task.split(mask_of(passing)))
        if task.wait.advances:
            task.advance()
        task.wait = None
        return True

    def _step(self, member: Member, task: Task, tasks: list[Task], node: Stmt, site: Site | None) -> bool:
        threads, gathers = task.threads, site is not None and site.gathers
        if gathers:
            member.meet(threads)
        self._changes += id(node) not in self._in_idle_loops
        if isinstance(node, _CONTROL):
            tasks += filter(None, [task.steer(node, self._stops)])
            if id(node) in self._polls:
                self._rest(task, node)
        else:
            self._perform(member, task, node)
            if task.wait is None:
                task.advance()
        if gathers:
            member.meet(threads)
        return True

    def _perform(self, member: Member, task: Task, node: Stmt) -> None:
        block, lanes, cluster = task.block, task.lanes, member.cluster
        match node:
            case nodes.Evaluate(call):
                task.wait = instructions.run(block, call, lanes)
            case nodes.Bind(var, nodes.Call("elect")):
                block.values[var], task.wait = instructions.elect(member)
            case nodes.Copy() if not node.is_plain:
                task.wait = transfers.copy(block, member, node, lanes)
            case nodes.Gemm(is_async=True):
                transfers.gemm(block, member, node, lanes)
            case nodes.Allocate(buffer):
                self._allocate(member, task, buffer)
            case nodes.Parallel():
                sizes = len(block.values), len(block.views)
                execute(block, (node,), lanes)
                task.forget(*sizes)
            case nodes.Atomic(order=order):
                if order in ACQUIRES:
                    member.acquire(task.threads, cluster.published)
                execute(block, (node,), lanes)
                if order in RELEASES:
                    cluster.published = joined(cluster.published, member.release(task.threads))
            case _:
                execute(block, (node,), lanes)

    def _allocate(self, member: Member, task: Task, buffer: Buffer) -> None:
        """Memory is made once, since tasks and blocks come to it at different times."""
        block, shape, data = task.block, build.static_ints(buffer.shape), buffer.data
        is_new = data not in block.storages
        if is_new and buffer.scope is Scope.SHARED:
            shared, slots = member.cluster.shared, block.run.cluster_size
            if data not in shared:
                access.allocate(block, buffer, (slots, *shape), task.lanes)
                access.declare(block, buffer, shape, row_major_strides(shape))
                shared[data] = block.storages[data]
                shared[data].history = Watch(block.views[buffer], slots)
            block.storages[data] = replace(
                shared[data], origin=member.rank * shared[data].cell_count // slots
            )
        elif is_new:
            access.allocate(block, buffer, shape, task.lanes)
            if data in self._in_products and buffer.scope is Scope.FRAGMENT:
                block.storages[data].history = Watch(block.views[buffer])
        access.declare(block, buffer, shape, row_major_strides(shape))
        storage = block.storages[data]
        if not is_new and buffer.scope in PER_THREAD and storage.definedness is not None:
            width = storage.cell_count // len(task.threads)
            cells = np.add.outer(np.flatnonzero(task.threads) * width, np.arange(width))
            storage.definedness.set(cells, 1, np.asarray(-1, np.int32))

    def _deadlock(self, tasks: dict[Member, list[Task]]) -> KernelError:
        stuck = [(member, task) for member, each in tasks.items() for task in each]
        stuck.sort(key=lambda pair: pair[1].wait is None or not pair[1].wait.is_likely_cause)
        lines = []
        for member, task in stuck[:_MOST_LISTED]:
            if task.wait is not None:
                reason = task.wait.describe(task.threads)
            else:
                awaited = self._awaited(task, tasks[member])
                late = awaited.threads if awaited else self._awaited_lanes(task, tasks[member])
                reason = f"{thread_names(late)}, which share this operation"
            verb = "waits" if task.threads.sum() == 1 else "wait"
            lines.append(
                f"  {thread_names(task.threads)}{member.suffix} {verb}{quote(task.span)} for {reason}"
            )
        lines += [f"  and {len(stuck) - _MOST_LISTED} more"] * (len(stuck) > _MOST_LISTED)
        return KernelError(
            "\n".join(["deadlock: no thread can go on", *lines]),
            kind="deadlock",
            hint="check each barrier's count (of threads), the bytes that it expects, and the parity: "
            "a wait for phase n passes n % 2",
            span=stuck[0][1].span,
        )
