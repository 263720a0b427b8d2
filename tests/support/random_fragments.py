"""Random programs whose tiles are fragments, used in the regular ways that keep them in registers."""

import math

from support.random_programs import DTYPES, Array, Program

SIZES = [1, 2, 3, 4, 8, 8, 12, 16, 16, 20, 24, 32, 32, 37, 48, 64, 80]
THREADS = [(1,), (7,), (32,), (32,), (48,), (64,), (64,), (96,), (100,), (128,), (128,), (16, 4), (8, 2, 2)]


class FragmentProgram(Program):
    def _write(self):
        pick = self.random.choice
        self.threads = pick(THREADS)
        self.thread_count = math.prod(self.threads)
        m, n = (pick(SIZES if self.thread_count > 7 else SIZES[:9]) for _ in "mn")
        self.inputs = [Array(name, (pick([9, 96]), pick([17, 40, 64, 160])), pick(DTYPES)) for name in "AB"]
        shapes = [(m, n), (m, n), (n, m), pick([(m, m), (n, n), (m, n)])]
        self.tiles = [Array(f"S{k}", shape, pick(DTYPES)) for k, shape in enumerate(shapes)]
        self.rows = [Array(f"R{k}", (size,), pick(DTYPES)) for k, size in enumerate([m, n, m])]
        self.cells = Array("cells", (self.thread_count,), "int32")
        source = super()._write()
        for array in self.tiles + self.rows:
            if self.random.random() < 0.85:
                source = source.replace(f"{array.name} = T.alloc_shared", f"{array.name} = T.alloc_fragment")
        return source

    def block_statement(self, names, depth):
        for _ in range(self.random.randint(1, 3)):
            choice = self.random.random()
            if choice < 0.08:
                super().block_statement(names, min(depth, 1))
            elif choice < 0.14 and depth:
                k = self.fresh("k")
                with self.block(f"for {k} in T.{self.random.choice(['serial', 'unroll'])}(2):"):
                    self.block_statement([*names, k], 0)
            elif choice < 0.2 and depth and self.thread_count > 32:
                with self.block(f"if {self.random.choice(['t < 32', 't >= 32', 't // 16 == 1'])}:"):
                    self.block_statement(names, 0)
            else:
                kinds = [self.broadcast] * 4 + [self.load, self.effects, self.along_rows, self.reshape]
                kinds += [
                    self.slices,
                    self.reduce,
                    self.reduce,
                    self.scan,
                    self.gemm,
                    self.chain,
                    self.scalars,
                ]
                self.random.choice(kinds)(names)

    def regular(self, counters, barred, names):
        """An element of some array, or of an input, at indices that follow from the counters."""
        array = self.random.choice([a for a in self.tiles + self.rows + self.inputs if a is not barred])
        indices = []
        for size in array.shape:
            name, extent = self.random.choice(counters)
            if array in self.inputs:
                name, extent = counters[min(len(indices), len(counters) - 1)]
                forms = [
                    name,
                    f"{name} + b * 8",
                    f"{name} // 2",
                    f"{name} + 3",
                    f"{name} - 8",
                    f"63 - {name}",
                ]
            elif exact := [name for name, extent in counters if extent == size]:
                forms = exact * 6 + [f"{exact[0]} // 2", f"{size - 1} - {exact[0]}", 0]
            else:
                forms = [name if extent < size else f"{name} % {size}", f"{[*names, 'b'][0]} % {size}"]
            indices.append(str(self.random.choice(forms)))
        return f"{array.name}[{', '.join(indices)}]"

    def over(self, array):
        counters = [(self.fresh("i"), size) for size in array.shape]
        order = counters[:: self.random.choice([1, 1, 1, -1])]
        header = f"for {', '.join(n for n, _ in order)} in T.Parallel({', '.join(str(s) for _, s in order)}):"
        return counters, f"{array.name}[{', '.join(n for n, _ in counters)}]", self.block(header)

    def broadcast(self, names):
        array = self.random.choice(self.tiles * 2 + self.rows)
        counters, cell, loop = self.over(array)
        a, b = (self.regular(counters, array, names) for _ in "ab")
        store = f"{cell} = T.clamp({self.random.choice([cell, a])} + {b}, -4, 4)"
        with loop:
            if self.random.random() < 0.25:
                with self.block(f"if {counters[-1][0]} + b * 4 < {self.random.choice([8, 13, 24])}:"):
                    self.line(store)
            else:
                self.line(store)

    def load(self, names):
        tile = self.random.choice(self.tiles)
        row, column = (self.random.choice([0, "b * 16", -8, 2, "b * 4", "T.int32(A[0, b])"]) for _ in "ij")
        self.line(f"T.copy({self.random.choice('AB')}[b + {row}, b * 0 + {column}], {tile.name})")

    def effects(self, names):
        """Effects in a loop over a row, whose elements several threads may hold."""
        row = self.random.choice(self.rows)
        (counter,), cell, loop = self.over(row)
        target = f"Threads[b, 4, {counter[0]}]"
        with loop:
            self.line(self.random.choice([f"T.atomic_add({target}, {cell})", f"{target} += {cell}"]))
            self.line(self.random.choice([f"{cell} = -{cell}", f"{cell} = T.int32({target}) % 4", "pass"]))

    def along_rows(self, names):
        tile = self.random.choice(self.tiles)
        row = next(row for row in self.rows if row.shape[0] == tile.shape[0])
        (counter,), cell, loop = self.over(row)
        j = self.fresh("j")
        with loop, self.block(f"for {j} in T.serial({tile.shape[1]}):"):
            self.line(f"{cell} = T.clamp({cell} + {tile.name}[{counter[0]}, {j}], -4, 4)")

    def reshape(self, names):
        tile, view = self.random.choice(self.tiles), self.fresh("view")
        size = math.prod(tile.shape)
        first = self.random.choice([n for n in (1, 2, 3, 4, 8) if size % n == 0])
        self.line(f"{view} = T.reshape({tile.name}, {(first, size // first)})")
        self.keep_small(view, Array(view, (first, size // first), tile.dtype))
        if self.random.random() < 0.5:
            self.line(f"T.copy({view}, G[b, 0, 0])")

    def slices(self, names):
        dst, src = self.random.choice(self.tiles), self.random.choice(self.tiles)
        rows, columns = (max(min(pair) // 2, 1) for pair in zip(dst.shape, src.shape, strict=True))

        def box(array):
            top = self.random.choice([0, array.shape[0] - rows, f"b * {array.shape[0] - rows}"])
            left = self.random.choice([0, array.shape[1] - columns])
            return f"{array.name}[{top}:{top} + {rows}, {left}:{left + columns}]"

        forms = [f"T.copy({box(src)}, {box(dst)})"] * 3 + [f"T.fill({box(dst)}, 3)"]
        forms += [f"T.fill({dst.name}[:, 0:T.min(b + 3, {dst.shape[1]})], 1)"]
        self.line(self.random.choice([*forms, f"T.copy({box(src)}, G[b, 4, 8])"]))

    def chain(self, names):
        """A product of two of the tiles, which have layouts of their own."""
        a, b = self.temporary(self.tiles[0].shape, "float32"), self.temporary(self.tiles[2].shape, "float32")
        total = self.temporary((self.tiles[0].shape[0],) * 2, "float32")
        self.line(f"T.copy(S0, {a})")
        self.line(f"T.copy(S2, {b})")
        self.line(f"T.gemm({a}, {b}, {total}, clear_accum=True)")
        self.line(
            f"T.reduce_max({total}, R0, dim={self.random.randrange(2)})"
            if self.rows[0].dtype != "int8"
            else "pass"
        )
        self.line(f"T.gemm({total}, {b}, {a}, transpose_B=True)")
        self.keep_small(a, self.tiles[1])
        self.keep_small("R0", self.rows[0])

    def scalars(self, names):
        tile = self.random.choice(self.tiles)
        a, b = (f"{tile.name}[{self.random.randrange(tile.shape[0])}, b % {tile.shape[1]}]" for _ in "ab")
        self.line(self.random.choice([f"{a} = -{b}", f"v0 = {a}", f"T.fill(R1, {a})"]))
