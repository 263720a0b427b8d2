"""Compares targets with the interpreter on programs that Hypothesis draws, and shrinks those that differ.

python -m support.hunting SEED COUNT TARGET [TARGET ...]
"""

import gc
import itertools
import os
import sys
import time
import warnings
import zlib
from collections import Counter
from contextlib import nullcontext
from functools import cache

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import tilery
from support.random_fragments import FragmentProgram
from support.random_pipelines import PipelineProgram
from support.random_programs import Program
from tilery.passes.runner import watching_passes

KINDS = [Program, Program, Program, FragmentProgram, PipelineProgram]
SHRINKING_SECONDS = 30
SHARE = (*range(20), 33, 54, 90, 498)  # The last ones have what planted bugs need, and the others lack.


@cache
def below(stop):
    return st.sampled_from(range(stop))


class Choices:
    """The part of `random.Random` that the generators use. Hypothesis shrinks toward earlier choices."""

    def __init__(self, draw):
        self._draw = draw

    def randrange(self, stop):
        return self._draw(below(stop))

    def randint(self, low, high):
        return low + self.randrange(high - low + 1)

    def choice(self, options):
        return options[self.randrange(len(options))]

    def random(self):
        """Generators take a rare turn below a threshold, so this shrinks toward 1."""
        return 1 - (self.randrange(100) + 0.5) / 100


@st.composite
def programs(draw):
    choices = Choices(draw)
    return choices.choice(KINDS)(choices, is_small=choices.random() > 0.1)


def seeded(number):
    """The programs that CI runs. They do not change with Hypothesis's version."""
    return KINDS[number % len(KINDS)](number, is_small=number % 8 != 7)


def reading_back():
    def check(name, func):
        tilery.ir.assert_structural_equal(tilery.from_source(func.script()), func)

    return watching_passes(check)


def compare(program, target, *, reads_back=False):
    """Gives False if the target has too little shared memory for the program."""
    if tilery.Target(target).kind in ("vulkan", "webgpu", "metal"):
        program = program.without_64_bits()
    expected = program.run("interpreter")
    try:
        with reading_back() if reads_back else nullcontext():
            found = program.run(target)
    except tilery.CompileError as error:
        if "max_shared_memory_per_block" in str(error):
            return False
        error.add_note(program.source)
        raise
    except Exception as error:
        error.add_note(program.source)
        raise
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], f"{name} of\n{program.source}")
    return True


def hunt(first_seed, count, target):
    """Runs `count` different programs, in batches, each of which ends at its first failure."""
    tally, outcomes = Counter(), {}
    for batch in itertools.count(first_seed * 10**6):
        if tally["agreed"] + tally["failed"] >= count:
            return tally
        try:
            run_batch(batch, min(count - tally["agreed"], 100), target, tally, outcomes)
        except Exception as error:
            tally["failed"] += 1
            print(f"--- {target}, batch {batch}: {type(error).__name__}: {error}")
            print(*getattr(error, "__notes__", [])[:2], sep="\n")
        print(f"{target}: {dict(tally)}", flush=True)


def run_batch(batch, size, target, tally, outcomes):
    failed_at = []

    def outcome_of(program):
        # Reading a script back costs more than the pass that made it, so one program in 16 does.
        reads_back = zlib.crc32(program.source.encode()) % 16 == 0
        try:
            has_run = compare(program, target, reads_back=reads_back)
        except Exception as error:
            return error
        tally["agreed" if has_run else "too large"] += not failed_at  # Steps of shrinking do not count.

    @seed(batch)
    @settings(
        max_examples=max(size, 10),
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def search(program):
        if program.source not in outcomes:
            if failed_at and time.monotonic() > failed_at[0] + SHRINKING_SECONDS:
                return
            outcomes[program.source] = outcome_of(program)
        if error := outcomes[program.source]:
            failed_at.append(time.monotonic())
            raise error

    search()


if __name__ == "__main__":
    os.environ["TILERY_DISABLE_CACHE"] = "1"
    warnings.simplefilter("ignore", tilery.TileryWarning)
    gc.set_threshold(100_000)
    tallies = [hunt(int(sys.argv[1]), int(sys.argv[2]), target) for target in sys.argv[3:]]
    sys.exit(any(tally["failed"] for tally in tallies))
