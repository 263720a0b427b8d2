"""Compares targets with the interpreter on programs that Hypothesis draws, and shrinks those that differ.

python -m support.hunting SEED COUNT TARGET [TARGET ...]
"""

import argparse
import faulthandler
import gc
import hashlib
import itertools
import math
import os
import sys
import time
import warnings
from collections import Counter, defaultdict
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import tilery
from support.random_chains import ChainProgram
from support.random_fragments import FragmentProgram
from support.random_integers import IntegerProgram
from support.random_pipelines import PipelineProgram
from support.random_products import ProductProgram
from support.random_programs import Program
from tilery.passes.runner import watching_passes

FIRST_KINDS = [Program, Program, Program, FragmentProgram, PipelineProgram]
LATER_KINDS = [IntegerProgram, ChainProgram, IntegerProgram, ChainProgram, ProductProgram]
BATCH_SIZE = 200
SHARE = (*range(20), 33, 54, 90, 498, *range(500, 510))  # The single ones have what planted bugs need.

# The last compiler's optimiser takes longer than all the rest, so most programs do without it.
WITHOUT_OPTIMISER = {"cpu": "-O0", "opencl": "-cl-opt-disable", "cuda-sim": "-Xptxas -O0"}


class Choices:
    """The part of `random.Random` that the generators use. Hypothesis shrinks toward earlier choices."""

    def __init__(self, source):
        self._source = source

    def randrange(self, stop):
        return self._source.choice(range(stop))

    def randint(self, low, high):
        return low + self.randrange(high - low + 1)

    def choice(self, options):
        return options[self.randrange(len(options))]

    def random(self):
        """Generators take a rare turn below a threshold, so this shrinks toward 1."""
        return 1 - (self.randrange(100) + 0.5) / 100


@st.composite
def programs(draw):
    # With a strategy for each choice, half of the programs would be earlier ones with one choice changed.
    choices = Choices(draw(st.randoms()))
    return choices.choice(FIRST_KINDS + LATER_KINDS * 2)(choices, is_small=choices.random() > 0.06)


def seeded(number):
    """The programs that CI runs. They do not change with Hypothesis's version."""
    kinds = FIRST_KINDS if number < 500 else LATER_KINDS
    return kinds[number % len(kinds)](number, is_small=number % 8 != 7)


def reading_back():
    last = None

    def check(name, func):
        nonlocal last
        if func != last:
            tilery.ir.assert_structural_equal(tilery.from_source(func.script()), func)
        last = func

    return watching_passes(check)


def as_run_on(target, program):
    return (
        program.without_64_bits() if tilery.Target(target).kind in ("vulkan", "webgpu", "metal") else program
    )


def compare(program, target, *, reads_back=False, is_optimised=True):
    """Gives False if the target has too little shared memory for the program."""
    program = as_run_on(target, program)
    flags = None if is_optimised else WITHOUT_OPTIMISER.get(tilery.Target(target).kind)
    try:
        expected = program.expected
        with reading_back() if reads_back else nullcontext():
            found = program.run(lambda func: tilery.compile(func, target=target, compile_flags=flags))
    except Exception as error:
        if isinstance(error, tilery.CompileError) and "max_shared_memory_per_block" in str(error):
            return False
        error.add_note(program.source)
        raise
    for name, array in expected.items():
        if not np.array_equal(found[name], array):
            np.testing.assert_array_equal(found[name], array, f"{name} of\n{program.source}")
    return True


class Ledger:
    """What became of each program on each target. Hunts that share its file never repeat a program."""

    def __init__(self, path):
        self._path, self._position = path, 0
        self.outcomes = defaultdict(dict)

    def catch_up(self):
        if self._path and self._path.exists():
            with self._path.open() as file:
                file.seek(self._position)
                for target, digest, outcome in (line.strip().split("\t") for line in file.readlines()):
                    self.outcomes[target][digest] = outcome
                self._position = file.tell()

    def record(self, target, digest, outcome):
        self.outcomes[target][digest] = outcome
        if self._path:
            with self._path.open("a") as file:
                file.write(f"{target}\t{digest}\t{outcome}\n")

    def tally(self, target):
        return Counter(each for outcome in self.outcomes[target].values() for each in outcome.split(", "))


class Hunt:
    def __init__(self, options):
        self.options, self.ledger = options, Ledger(options.ledger)
        self.deadline = time.monotonic() + options.seconds
        self.failures = 0

    def unfinished(self):
        tallies = {target: self.ledger.tally(target) for target in self.options.targets}
        return [t for t, tally in tallies.items() if tally["agreed"] + tally["failed"] < self.options.count]

    def run(self):
        for batch in itertools.count(self.options.seed * 10**6):
            self.ledger.catch_up()
            if not self.unfinished() or time.monotonic() > self.deadline:
                return
            Batch(self, batch).run()
            for target in self.options.targets:
                print(f"{target}: {dict(self.ledger.tally(target))}", flush=True)


class Batch:
    """One run of Hypothesis. It ends at its first failure, which it shrinks on that target alone."""

    def __init__(self, hunt, number):
        self.hunt, self.number = hunt, number
        self.targets = hunt.unfinished()
        self.manner, self.failed_at, self.errors = {}, None, {}

    def run(self):
        @seed(self.number)
        @settings(
            max_examples=max(min(BATCH_SIZE, self.hunt.options.count), 10),
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @given(programs())
        def search(program):
            if self.failed_at is None:
                self.explore(program)
            else:
                self.shrink(program)
            if error := self.errors.get(program.source):
                raise error

        try:
            search()
        except Exception as error:
            self.hunt.failures += 1
            print(
                f"--- {self.targets[0]}, batch {self.number}, {self.manner}: {type(error).__name__}: {error}"
            )
            print(*getattr(error, "__notes__", [])[:2], sep="\n")

    def explore(self, program):
        options, ledger = self.hunt.options, self.hunt.ledger
        for target in self.targets:
            digest = hashlib.sha256(as_run_on(target, program).source.encode()).hexdigest()[:16]
            if digest in ledger.outcomes[target] or time.monotonic() > self.hunt.deadline:
                continue
            self.manner = {
                "reads_back": int(digest[:8], 16) % options.read_back_every == 0,
                "is_optimised": int(digest[8:], 16) % options.optimise_every == 0,
            }
            try:
                has_run = compare(program, target, **self.manner)
            except Exception as error:
                ledger.record(target, digest, "failed")
                self.targets, self.failed_at, self.errors = (
                    [target],
                    time.monotonic(),
                    {program.source: error},
                )
                return
            outcome = ["agreed", *["read back"] * self.manner["reads_back"]] if has_run else ["too large"]
            ledger.record(target, digest, ", ".join(outcome))

    def shrink(self, program):
        if (
            program.source in self.errors
            or time.monotonic() > self.failed_at + self.hunt.options.shrink_seconds
        ):
            return
        self.errors[program.source] = None
        try:
            compare(program, self.targets[0], **self.manner)
        except Exception as error:
            self.errors[program.source] = error


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int, help="at least this many different programs on each target")
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop then, whatever the count")
    parser.add_argument("--shrink-seconds", type=float, default=30)
    parser.add_argument(
        "--read-back-every", type=int, default=16, help="1 checks every script after every pass"
    )
    parser.add_argument(
        "--optimise-every", type=int, default=4, help="1 always uses a user's C and OpenCL flags"
    )
    parser.add_argument("--ledger", type=Path, help="a file of outcomes, for several hunts toward one count")
    hunt = Hunt(parser.parse_args())

    os.environ["TILERY_DISABLE_CACHE"] = "1"
    warnings.simplefilter("ignore", tilery.TileryWarning)
    faulthandler.enable()
    gc.set_threshold(100_000)
    hunt.run()
    return bool(hunt.failures)


if __name__ == "__main__":
    sys.exit(main())
