"""Random programs on integers of every width and any size, whose arithmetic wraps and so is exact.

Floats occur only where no contraction can change them. Each statement writes an output of its own.
"""

import math

import numpy as np

import tilery
from support.random_programs import BLOCKS, Array, Program

INTEGERS = ["int32"] * 3 + ["uint32", "int8", "uint8", "int16", "uint16", "int64", "uint64"]
FLOATS = ["float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "float8_e5m2"]
NUMBERS = [1, 2, 3, 4, 7, 8, 16, 100, 127]
SIZES = [1, 2, 3, 4, 8, 8, 13, 16, 16, 32, 37, 64]
THREADS = [(1,), (1,), (5,), (32,), (32,), (40,), (64,), (16, 4)]


class IntegerProgram(Program):
    def _write(self):
        pick = self.random.choice
        self.threads = pick(THREADS)
        self.thread_count = math.prod(self.threads)
        self.inputs = [Array(name, (pick([9, 70]), pick([17, 64, 150])), pick(INTEGERS)) for name in "AB"]
        self.inputs.append(Array("s", (), pick(INTEGERS)))
        self.outputs, self.readable = [], []
        self.line(f"t = T.get_thread_binding(0) + T.get_thread_binding(1) * {self.threads[0]}")
        for _ in range(1 if self.is_small else 3):
            self.statement()
        return self.function()

    def statement(self):
        self.random.choice([self.elementwise] * 3 + [self.serial] * 3 + [self.atomics, self.warps])()

    def filled(self, array, rng):
        """Any bits, small numbers, and numbers at the ends of the range."""
        dtype = tilery.DataType(array.dtype)
        if not dtype.is_integer:
            return super().filled(array, rng)
        ends = np.array([dtype.min_value, dtype.min_value + 1, dtype.max_value], dtype.numpy)
        bits = rng.integers(dtype.min_value, dtype.max_value, array.shape, dtype.numpy)
        kinds = [bits, rng.choice(ends, array.shape), *[super().filled(array, rng)] * 2]
        return np.choose(rng.integers(4, size=array.shape), kinds)

    def output(self, *shape, dtype=None):
        array = Array(self.fresh("Y"), (BLOCKS, *shape), dtype or self.random.choice(INTEGERS))
        self.outputs.append(array)
        return array.name

    # Expressions

    def index(self, names):
        if self.random.random() < 0.1:
            return f"T.{self.random.choice(['int8', 'uint8'])}({self.leaf(names)} * 3)"
        return super().index(names) if self.random.random() < 0.6 else [*names, "b"][len(names) - 1]

    def leaf(self, names):
        pick = self.random.choice
        kind = pick(["load"] * 4 + ["name"] * 3 + ["scalar", "constant"] + ["own"] * 5 * bool(self.readable))
        if kind == "load":
            return self.global_point(names)
        if kind == "own":
            return pick(self.readable)(names)
        if kind == "constant":
            return f"T.{pick(['max_value', 'min_value'])}('{pick(INTEGERS)}')"
        return "s" if kind == "scalar" else pick([*names[-1:], *names, "b"])

    def integer(self, names, depth=2):
        if not depth:
            return self.leaf(names)
        pick = self.random.choice

        def operand():
            return self.integer(names, self.random.randrange(depth))

        def right():
            return pick([*NUMBERS, -1, -3, -8]) if self.random.random() < 0.4 else operand()

        forms = [lambda: f"({operand()} {pick(['+', '+', '-', '*', '//', '%'])} {right()})"] * 5 + [
            lambda: f"({operand()} {pick('&|^')} {pick([pick(NUMBERS), operand()])})",
            lambda: f"({operand()} {pick(['<<', '>>'])} {pick([1, 3, 7, f'({operand()} & 7)'])})",
            lambda: f"T.{pick(['min', 'max', 'truncdiv', 'truncmod', 'ceildiv'])}({operand()}, {right()})",
            lambda: f"{pick(['-', '~', 'T.abs', 'T.popcount', 'T.clz'])}({operand()})",
            lambda: f"T.{pick(INTEGERS)}({operand()})",
            lambda: f"T.{pick(INTEGERS)}({self.condition(names, depth - 1)})",
            lambda: f"T.if_then_else({self.condition(names, depth - 1)}, {operand()}, {right()})",
            lambda: f"T.int32(T.clamp(T.float32({self.real(names, depth - 1)}), -1e9, 1e9))",
        ]
        return f"({pick(forms)()})"

    def real(self, names, depth):
        pick = self.random.choice
        dtype = pick(FLOATS)
        a = f"T.{dtype}({self.integer(names, depth)})"
        if "8" in dtype or self.random.random() < 0.3:
            return a
        b = f"T.{pick(FLOATS[:4])}({self.leaf(names)})"
        rounded = f"T.{pick(['floor', 'ceil', 'trunc', 'round'])}({a} * T.{dtype}(0.25))"
        return pick([f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"T.max({a}, {b})", f"T.abs({a})", rounded])

    def condition(self, names, depth=1):
        pick = self.random.choice
        if depth and self.random.random() < 0.25:
            a, b = (self.condition(names, depth - 1) for _ in "ab")
            return pick([f"({a} and {b})", f"({a} or {b})", f"(not {a})", f"({a} != {b})"])
        right = pick([0, 3, 20, -1]) if self.random.random() < 0.5 else self.leaf(names)
        left = self.integer(names, depth)
        if depth:  # A sum with a counter is compared as an index, which only 64-bit targets keep exact.
            counted = f"{pick([*names, 'b'])} * {pick(NUMBERS)} - {pick([*names, 'b'])}"
            left = pick([f"T.{pick(INTEGERS)}(T.uint64({left}))", counted])
        return f"({left} {pick(['<', '<=', '>', '>=', '==', '!='])} {right})"

    # Statements

    def counted(self, names):
        """The header of a serial loop, and its counter."""
        pick, k = self.random.choice, self.fresh("k")
        start, stop = pick([0, 0, 0, 1, -3, "b", names[-1] + " % 4"]), pick(SIZES[:-1])
        varying = f"T.int32({self.leaf(names)} & 15)"
        bounds = pick([stop, stop, f"{start}, {stop}", f"{start}, {varying}"])
        stepped = pick(
            [f"{start}, {stop}, {pick([2, 3])}", f"{pick([stop, varying])}, {start}, {pick([-1, -2])}"]
        )
        loop = pick([f"serial({bounds})"] * 3 + [f"serial({stepped})", f"vectorized({pick([2, 4, 8, 16])})"])
        return self.block(f"for {k} in T.{loop}:"), k

    def nest(self, names, depth, write, is_in_loop=False):
        """Calls `write` inside bindings, branches and serial loops."""
        choice = self.random.random()
        if not depth or choice > 0.75:
            write(names)
        elif choice < 0.1:
            name = self.fresh("n")
            self.line(f"{name} = T.int16({self.integer(names, 1)})")
            self.nest([name, *names], depth - 1, write, is_in_loop)
        elif choice < 0.2:
            for _ in range(2):
                self.nest(names, depth - 1, write, is_in_loop)
        elif choice < 0.4:
            with self.block(f"if {self.condition(names)}:"):
                self.nest(names, depth - 1, write, is_in_loop)
                if is_in_loop and self.random.random() < 0.3:
                    self.line(self.random.choice(["break", "continue"]))
            if self.random.random() < 0.3:
                with self.block("else:"):
                    write(names)
        else:
            loop, k = self.counted(names)
            with loop:
                self.nest([*names, k], depth - 1, write, is_in_loop=True)

    def assign(self, cell, names):
        value = self.integer(names, self.random.choice([0, 1, 1, 2, 2, 3]))
        updates = [f"+= {value}", f"+= {value}", f"^= {value}", f"= T.max({cell}, {value})"]
        self.line(f"{cell} {self.random.choice([f'= {value}'] * 4 + updates)}")

    def over(self, shape):
        counters = [self.fresh("i") for _ in shape]
        return counters, self.block(f"for {', '.join(counters)} in T.Parallel(*{list(shape)}):")

    def elementwise(self):
        pick = self.random.choice
        shape = pick([(pick(SIZES) * 4,), (pick(SIZES[:9]), pick(SIZES))])
        order = pick([1, 1, 1, -1])
        result = self.output(*(size + pick([0, 0, 0, 5]) for size in shape[::order]))
        counters, loop = self.over(shape)
        cell = f"{result}[b, {', '.join(counters[::order])}]"
        with loop:
            self.nest(counters, pick([0, 1, 2]), lambda names: self.assign(cell, names))

    def serial(self):
        """Each thread reads and writes a row, an array and a variable of its own, in any order."""
        pick = self.random.choice
        row, size = self.output(self.thread_count, pick([16, 40])), pick([4, 8, 13, 16])
        own, variable = self.fresh("own"), self.fresh("v")
        self.line(f"{own} = T.alloc_local({size}, '{pick(INTEGERS)}')")
        self.line(f"T.copy(A[t, {pick([0, 1, 8])}], {own})")
        self.line(f"{variable} = T.alloc_var('{pick(INTEGERS)}', init={self.leaf(['t'])})")
        self.readable = [
            *[lambda names: f"{row}[b, t, {self.index(names)}]"] * 2,
            lambda names: f"{own}[T.int32({self.index(names)}) % {size}]",
            lambda names: variable,
        ]
        for _ in range(self.random.randint(1, 2)):
            self.nest(["t"], 3, lambda names: self.assign(pick(self.readable)(names), names))
        self.readable = []
        kept = self.output(self.thread_count, size + 1)
        self.line(f"T.copy({own}, {kept}[b, t, 0])")
        self.line(f"{kept}[b, t, {size}] = {variable}")

    def atomics(self):
        pick = self.random.choice
        size, op = pick(SIZES), pick(["add", "add", "max", "min", "or"])
        result, cells = self.output(size), self.fresh("cells") if self.random.random() < 0.5 else None

        def update(names):
            at = self.index(names)
            cell = f"{cells}[T.int32({at}) % {size}]" if cells else f"{result}[b, {at}]"
            self.line(f"T.atomic_{op}({cell}, {self.integer(names, 1)})")

        if cells:
            self.line(f"{cells} = T.alloc_shared({size}, {result}.dtype)")
            self.line(f"T.copy({result}[b, :], {cells})")
        if self.random.random() < 0.5:
            self.nest(["t"], 2, update)
        else:
            counters, loop = self.over([pick(SIZES) for _ in range(self.random.randint(1, 2))])
            with loop:
                self.nest(counters, 1, update)
        if cells:
            self.line(f"T.copy({cells}, {result}[b, :])")

    def warps(self):
        pick = self.random.choice
        cell = f"{self.output(self.thread_count)}[b, t]"

        def exchange(names):
            value, test = f"({self.integer(names, 1)})", self.condition(names)
            forms = [f"warp_reduce_{pick(['sum', 'max', 'min', 'bitand', 'bitor'])}({value})"] * 3
            forms += [f"any_sync({test})", f"all_sync({test})", f"uint32(T.ballot({test}))"]
            forms += ["uint32(T.activemask())", f"match_any_sync({value})", f"match_all_sync({value})"]
            if self.depth == 2 and self.thread_count % 32 == 0:  # A lane that is read must take part.
                lanes = f"{value}, {pick([1, 2, 5, 16, 't % 3'])}, width={pick([32, 32, 8, 4])}"
                forms += [f"shfl_{kind}({lanes})" for kind in ("sync", "up", "down", "xor")] * 3
                forms += [f"syncthreads_{kind}({test})" for kind in ("count", "and", "or")]
            self.line(f"{cell} = {cell} * 3 + T.{pick(forms)}")

        for _ in range(self.random.randint(1, 2)):
            self.nest(["t"], pick([0, 1, 2]), exchange)
