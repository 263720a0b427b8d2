"""Random tile programs, as source text, whose results are exact on every target.

Every value is a small integer, whatever its dtype, so that neither rounding nor the order of a sum can
excuse a difference. Programs are free of races by construction.
"""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import tilery

DTYPES = ["float32"] * 4 + ["int32"] * 3 + ["float16", "bfloat16", "float64", "int8", "int16", "int64"]
GEMM_TYPES = [("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32")]
GEMM_TYPES += [(dtype, dtype) for dtype in ("float16", "float32", "float64")]
SIZES = [1, 2, 3, 4, 5, 8, 8, 13, 16, 16, 20, 32, 32, 37, 48, 64]
THREADS = [(1,), (7,), (16,), (32,), (32,), (48,), (64,), (16, 2), (4, 16), (8, 2, 2)]
BLOCKS = 2


@dataclass(frozen=True)
class Array:
    name: str
    shape: tuple
    dtype: str


class Program:
    def __init__(self, seed, is_small=False):
        """`seed` may also be a source of choices, such as Hypothesis gives."""
        self.random = random.Random(seed) if isinstance(seed, int) else seed
        self.is_small = is_small
        self.lines, self.depth, self.count = [], 2, 0
        pick = self.random.choice
        self.threads = pick(THREADS)
        self.thread_count = math.prod(self.threads)
        sizes = [pick(SIZES) for _ in range(3)]
        self.inputs = [Array(name, (pick([9, 40, 70]), pick([17, 64, 150])), pick(DTYPES)) for name in "AB"]
        self.tiles = [Array(f"S{n}", (pick(sizes), pick(sizes)), pick(DTYPES)) for n in range(4)]
        self.rows = [Array(f"R{n}", (size,), pick(DTYPES)) for n, size in enumerate(sizes)]
        self.cells = Array("cells", (self.thread_count,), pick(["int32", "float32"]))
        self.variables = [Array(f"v{n}", (), pick(["int32", "float32", "float16"])) for n in range(2)]
        self.local = Array("own", (pick([2, 4, 8]),), pick(DTYPES))
        self.is_dynamic = self.random.random() < 0.3
        self.source = self._write()

    # Text

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def block(self, header):
        self.line(header)
        self.depth += 1
        yield
        self.depth -= 1

    def fresh(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def _write(self):
        for _ in range(1 if self.is_small else self.random.randint(1, 3)):
            self.block_statement([], 2)
        body, self.lines = self.lines, []
        text = "\n".join(body)
        on_chip = [a for a in (*self.tiles, *self.rows, self.cells) if a.name in text]
        # What only the right sides of assignments name cannot have changed.
        left_sides = "\n".join(line.partition("] = ")[0] for line in body)
        changed = [a for a in on_chip if a.name in left_sides or not self.is_small]
        own = [name for name in ["v0", "v1", "own[0]", "own[1]"] if name[:3].rstrip("[") in text]
        for array in on_chip:
            self.line(f"{array.name} = T.alloc_shared({array.shape}, '{array.dtype}')")
            self.line(f"T.copy({array.name}_out[b, {'0, ' * len(array.shape)}], {array.name})")
        tx, ty, tz = (f"T.get_thread_binding({axis})" for axis in range(3))
        width, height = (*self.threads, 1)[:2]
        self.line(f"t = {tx} + {ty} * {width} + {tz} * {width * height}")
        if "own[0]" in own:
            self.line(f"own = T.alloc_local({self.local.shape}, '{self.local.dtype}')")
            self.line("T.fill(own, 1)")
        for variable in self.variables:
            if variable.name in own:
                self.line(f"{variable.name} = T.alloc_var('{variable.dtype}')")
        self.lines += body
        for array in changed:
            self.line(f"T.copy({array.name}, {array.name}_out[b, {', '.join(':' for _ in array.shape)}])")
        for position, name in enumerate(own):
            self.line(f"Threads[b, {position}, t] = {name}")
        self.outputs = [Array(f"{a.name}_out", (BLOCKS, *a.shape), a.dtype) for a in on_chip] + [
            Array("Threads", (BLOCKS, 5, self.thread_count), "float32"),
            Array("G", (BLOCKS, 21, 45), self.random.choice(DTYPES)),
        ]
        return self.function()

    def function(self, launch=None):
        def annotation(array):
            shape = array.shape
            if self.is_dynamic and array.name in "AB":
                shape = f"T.dynamic('{array.name}_m, {array.name}_n')"
            return f"T.Tensor({shape}, '{array.dtype}')" if shape else f"T.{array.dtype}"

        params = ", ".join(f"{array.name}: {annotation(array)}" for array in self.inputs + self.outputs)
        kernel = f"    with {launch or f'T.Kernel({BLOCKS}, threads={self.threads}) as b'}:"
        return "\n".join(["@T.prim_func", f"def main({params}):", kernel, *self.lines, ""])

    def without_64_bits(self):
        """The same program for targets that have neither float64 nor int64."""
        return self._narrowed if "float64" in self.source or "int64" in self.source else self

    @cached_property
    def _narrowed(self):
        other = object.__new__(type(self))
        other.source = self.source.replace("float64", "float32").replace("int64", "int32")
        other.inputs, other.outputs = (
            [replace(array, dtype=array.dtype.replace("64", "32")) for array in arrays]
            for arrays in (self.inputs, self.outputs)
        )
        return other

    @cached_property
    def func(self):
        return tilery.from_source(self.source)

    @cached_property
    def expected(self):
        return self.run("interpreter")

    def filled(self, array, rng):
        return rng.integers(-4, 5, array.shape).astype(tilery.DataType(array.dtype).numpy)

    def run(self, target):
        """`target` may also be a function that makes the kernel."""
        rng = np.random.default_rng(0)
        arrays = [self.filled(each, rng)[()] for each in self.inputs + self.outputs]
        (target(self.func) if callable(target) else tilery.compile(self.func, target=target))(*arrays)
        return {each.name: array for each, array in zip(self.inputs + self.outputs, arrays, strict=True)}

    # Expressions. `names` are the integers in scope, and `barred` is the array that must not be read.

    def index(self, names):
        name, other = (self.random.choice(names[-2:] * 3 + names + ["b"]) for _ in range(2))
        number = self.random.choice([1, 2, 3, 4, 8, 16])
        plain = [name, name, name, f"{name} + {number}", f"{name} - {number}", f"b * {number} + {name}"]
        mixed = [f"{name} // {number}", f"{name} * {number} + {other}", f"{number * 4} - {name}"]
        loaded = [f"{name} % {number}", f"T.int32(A[b, {name}]) + {other}", f"T.int32(B[0, b]) + {name}"]
        return self.random.choice(plain + mixed + loaded)

    def global_point(self, names):
        return f"{self.random.choice('AB')}[{self.index(names[:-1])}, {self.index(names)}]"

    def element(self, array, names):
        indices = [
            self.random.choice([*names[-2:], f"({self.index(names)})"]) + f" % {size}" for size in array.shape
        ]
        return f"{array.name}[{', '.join(indices)}]"

    def condition(self, names, barred, depth=1):
        op = self.random.choice(["<", "<", ">=", "==", "!="])
        choice = self.random.random()
        if choice < 0.5:
            return f"{self.index(names)} {op} {self.random.choice([self.index(names), 3, 9, 20])}"
        if choice < 0.8 or not depth:
            return f"{self.value(names, barred, 0)} {op} {self.random.randint(-1, 2)}"
        a, b = (self.condition(names, barred, 0) for _ in range(2))
        return self.random.choice([f"({a} and {b})", f"({a} or {b})", f"(not {a})"])

    def value(self, names, barred, depth=None):
        """An expression between -4 and 4."""
        depth = self.random.choice([0, 0, 1] if self.is_small else [0, 1, 1, 2]) if depth is None else depth
        if not depth:
            arrays = [a for a in (*self.tiles, *self.rows, self.cells) if a is not barred]
            leaves = [self.element(self.random.choice(arrays), names)] * 3 + [self.global_point(names)] * 2
            leaves += [f"({self.index(names)}) % 5"]
            if "t" in names:
                leaves += ["v0", "v1", self.element(self.local, names), self.element(self.cells, names)]
            return f"T.clamp({self.random.choice(leaves)}, -4, 4)"
        a, b = (self.value(names, barred, self.random.randrange(depth)) for _ in range(2))
        forms = [f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"T.max({a}, {b})", f"T.abs({a})", f"-{a}"]
        forms += [f"T.int32({a}) // T.int32({b})", f"T.int8({a}) % 3", f"T.int32({a}) >> (T.int32({b}) & 3)"]
        forms += [f"({a} if {self.condition(names, barred)} else {b})"] * 3
        return f"T.clamp({self.random.choice(forms)}, -4, 4)"

    # Statements for the whole block

    def block_statement(self, names, depth):
        kinds = [self.parallel] * 4 + [self.copy] * 2 + [self.reduce, self.scan, self.gemm, self.to_global]
        if depth and self.random.random() < 0.2:
            self.control([*names], depth, self.block_statement)
        elif self.random.random() < 0.35:
            for _ in range(self.random.randint(1, 3)):
                self.thread_statement([*names, "t"], 2)
        else:
            self.random.choice(kinds)(names)

    def control(self, names, depth, statement, barred=None):
        def body(names):
            for _ in range(self.random.choice([1, 1, 1, 2] if self.is_small else [1, 2])):
                statement(names, depth - 1)

        if self.random.random() < 0.5:
            with self.block(f"if {self.condition(names, barred)}:"):
                body(names)
            if self.random.random() < 0.4:
                with self.block("else:"):
                    body(names)
            return
        k = self.fresh("k")
        stop = self.random.choice([2, 4, 9, 18, f"({self.index(names)}) % 4"]) if depth < 2 else 3
        with self.block(f"for {k} in T.{self.random.choice(['serial', 'Pipelined', 'unroll'])}({stop}):"):
            if self.random.random() < 0.25:
                with self.block(f"if {self.condition([*names, k], barred)}:"):
                    self.line(self.random.choice(["break", "continue"]))
            body([*names, k])

    def parallel(self, names):
        array = self.random.choice(self.tiles * 2 + self.rows)
        counters = [self.fresh("i") for _ in array.shape]
        cell = f"{array.name}[{', '.join(counters)}]"
        pairs = list(zip(counters, array.shape, strict=True))[:: self.random.choice([1, 1, -1])]

        def update(names, depth):
            value = self.value(names, array)
            if depth and self.random.random() < 0.3:
                self.control(names, depth, update, array)
            else:
                total = self.random.choice([f"T.clamp({cell} + {value}, -4, 4)", f"T.max({cell}, {value})"])
                self.line(f"{cell} = {self.random.choice([value, total])}")

        loop = f"for {', '.join(n for n, _ in pairs)} in T.Parallel({', '.join(str(s) for _, s in pairs)}):"
        with self.block(loop):
            update(names + counters, 2)

    def copy(self, names):
        dst, src = self.random.choice(self.tiles), self.random.choice(self.tiles)
        if self.random.random() < 0.5:
            self.line(f"T.copy({self.global_point(names)}, {dst.name})")
            return
        extents = [self.random.randint(1, min(sizes)) for sizes in zip(dst.shape, src.shape, strict=True)]

        def box(array):
            starts = [self.random.randint(0, s - e) for s, e in zip(array.shape, extents, strict=True)]
            return f"{array.name}[{', '.join(f'{s}:{s + e}' for s, e in zip(starts, extents, strict=True))}]"

        self.line(self.random.choice([f"T.copy({box(src)}, {box(dst)})", f"T.fill({box(dst)}, 2)"]))

    def to_global(self, names):
        tile, i, j = self.random.choice(self.tiles), self.fresh("i"), self.fresh("j")
        if self.random.random() < 0.5:
            self.line(f"T.copy({tile.name}, G[b, {self.index(names)}, {self.index(names)}])")
            return
        with self.block(f"for {i}, {j} in T.Parallel{tile.shape}:"):
            with self.block(f"if {self.condition([*names, i, j], None)}:"):
                column = self.random.choice([f"{j} - 3", f"{j} * 2", f"40 - {j}"])
                self.line(f"G[b, {i}, {column}] = {tile.name}[{i}, {j}]")

    def keep_small(self, source, array):
        counters = ", ".join(self.fresh("i") for _ in array.shape)
        with self.block(f"for {counters} in T.Parallel(*{array.shape}):"):
            self.line(f"{array.name}[{counters}] = T.int32({source}[{counters}]) % 9 - 4")

    def temporary(self, shape, dtype):
        name = self.fresh("tile")
        self.line(f"{name} = T.alloc_fragment({shape}, '{dtype}')")
        return name

    def reduce(self, names):
        tile, dim = self.random.choice(self.tiles), self.random.randrange(2)
        row = next(row for row in self.rows if row.shape[0] == tile.shape[1 - dim])
        total = self.temporary(row.shape, self.random.choice(["float32", "int32", "float16"]))
        self.line(f"T.copy({row.name}, {total})")
        kind, clear = self.random.choice(["sum", "max", "min", "absmax"]), self.random.random() < 0.5
        self.line(f"T.reduce_{kind}({tile.name}, {total}, dim={dim}, clear={clear})")
        self.keep_small(total, row)

    def scan(self, names):
        tile = self.random.choice(self.tiles)
        total = self.temporary(tile.shape, "float32")
        self.line(f"T.copy({tile.name}, {total})")
        kind, reverse = self.random.choice(["cumsum", "cummax"]), self.random.random() < 0.3
        self.line(f"T.{kind}({total}, dim={self.random.randrange(2)}, reverse={reverse})")
        self.keep_small(total, tile)

    def gemm(self, names):
        tile, depth = self.random.choice(self.tiles), self.random.choice(SIZES)
        dtype, sums = self.random.choice(GEMM_TYPES)
        flips = [self.random.random() < 0.4 for _ in "ab"]
        shapes = (tile.shape[0], depth), (depth, tile.shape[1])
        operands = []
        for shape, flip in zip(shapes, flips, strict=True):
            rows, columns = shape[:: -1 if flip else 1]
            margin = self.random.choice([0, 0, 0, 3])
            name = self.temporary((rows + margin, columns + margin), dtype)
            self.line(f"T.copy({self.global_point(names)}, {name})")
            if self.random.random() < 0.2:
                self.line(f"{name}[0, 0] = {self.random.choice([3, f'-{name}[0, 0]'])}")
            operands.append(f"{name}[b:b + {rows}, 2:{columns + 2}]" if margin else name)
        total = self.temporary(tile.shape, sums)
        self.line(f"T.copy({tile.name}, {total})")
        clear = self.random.choice([False, False, True, "b == 0"])
        self.line(f"T.gemm({', '.join(operands)}, {total}, {flips[0]}, {flips[1]}, clear_accum={clear})")
        self.keep_small(total, tile)

    # Statements for each thread

    def thread_statement(self, names, depth):
        choice, value = self.random.random(), self.value(names, None)
        variable = self.random.choice(self.variables).name
        if depth and choice < 0.3:
            self.control(names, depth, self.thread_statement)
        elif depth and choice < 0.36:
            left = self.fresh("left")
            self.line(f"{left} = T.alloc_var('int32', init=T.int32({value}))")
            with self.block(f"while {left} > 0:"):
                self.line(f"{left} -= 1")
                self.thread_statement(names, depth - 1)
        elif choice < 0.42:
            name = self.fresh("n")
            self.line(f"{name} = T.int32({value})")
            self.thread_statement([*names, name], 0)
            self.thread_statement([*names, name], depth)
        elif choice < 0.48:
            self.line(f"T.atomic_add({self.element(self.cells, names)}, {value})")
        elif choice < 0.52:
            self.random.choice([self.parallel, self.copy, self.reduce])([])
        elif choice < 0.56:
            i = self.fresh("i")
            with self.block(f"for {i} in T.Parallel({self.random.choice(SIZES)}):"):
                self.line(f"v0 = T.max(v0, {self.value([*names, i], None, 1)})")
        else:
            shift = self.random.choice([0, 0, 1, 5])
            cells = [f"cells[(t + {shift}) % {self.thread_count}]", "cells[t]", "G[b, 2, t]"]
            self.line(f"{self.random.choice([*cells, variable, self.element(self.local, names)])} = {value}")
