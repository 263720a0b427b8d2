"""Random pipelined loops, of any depth, with shapes that tensor cores and asynchronous copies can take."""

import math

from support.random_programs import BLOCKS, Array, Program

TYPES = [("float16", "float32")] * 3 + [("bfloat16", "float32"), ("int8", "int32"), ("float32", "float32")]
THREADS = [(32,), (64,), (128,), (128,), (128,), (256,), (48,), (32, 4)]


class PipelineProgram(Program):
    def _write(self):
        pick = self.random.choice
        self.threads = pick(THREADS)
        self.thread_count = math.prod(self.threads)
        dtype, self.sums = pick(TYPES)
        m, n, depth = pick([16, 32, 64, 64, 24]), pick([8, 16, 32, 48, 64, 20]), pick([16, 16, 32, 64, 8])
        if dtype == "float32" or self.is_small:
            n, depth = min(n, 32), min(depth, 32)
        self.flips = [pick([False, True]) for _ in "ab"]
        # The arrays end within a tile or at its edge, and their rows are aligned or not.
        length = depth * pick([1, 2, 3, 5]) + pick([0, 0, 0, -8, 16, 3])
        rows, columns = m * BLOCKS + pick([0, 0, -8, -3]), n + pick([0, 0, 16, -1])
        self.shapes = {"A": (m, depth), "B": (depth, n)}
        self.inputs = [
            Array("A", self.flipped("A", (rows, max(length, 1))), dtype),
            Array("B", self.flipped("B", (max(length, 1), columns)), dtype),
            Array("P", (BLOCKS, 8), "int32"),
        ]
        self.outputs = [Array("C", (rows, columns), pick([self.sums, self.sums, "float16", "int32"]))]
        self.pipeline(dtype, m, n, depth, -(-length // depth))
        return self.function()

    def flipped(self, name, pair):
        return tuple(pair[::-1] if self.flips["AB".index(name)] else pair)

    def pipeline(self, dtype, m, n, depth, steps):
        pick = self.random.choice
        for name, shape in self.shapes.items():
            self.line(f"{name}_tile = T.alloc_shared({self.flipped(name, shape)}, '{dtype}')")
        self.line(f"total = T.alloc_fragment(({m}, {n}), '{self.sums}')")
        self.line("T.fill(total, 1)")
        is_read_after = self.random.random() < 0.2
        if is_read_after or self.random.random() < 0.1:
            self.line("T.clear(A_tile)")
        bounds = pick([steps] * 4 + [0, 1, "P[b, 0] + 1", "b * 3", f"1, {steps + 1}", f"P[b, 1], {steps}"])
        with self.block(f"for k in T.Pipelined({bounds}, num_stages={pick([2, 3, 3, 4, 1, 0, 5])}):"):
            self.step(m, n, depth)
        if is_read_after:
            with self.block(f"for i, j in T.Parallel({m}, {n}):"):
                self.line(f"total[i, j] += A_tile[{self.point('A', 'i', f'j % {depth}')}]")
        self.finish(m, n)

    def point(self, name, row, column):
        return ", ".join(self.flipped(name, (row, column)))

    def step(self, m, n, depth):
        pick = self.random.choice
        place = pick(["k"] * 5 + ["P[b, k % 8]", "3 - k"])
        if place != "k":
            self.line(f"place = {place}")
            place = "place"
        jump = pick([None] * 7 + ["continue", "break", "skip"])
        if jump in ("continue", "break"):
            with self.block("if P[b, k % 8] > 2:"):
                self.line(jump)
        copies = [
            f"T.copy(A[{self.point('A', f'b * {m}', f'{place} * {depth}')}], A_tile)",
            f"T.copy(B[{self.point('B', f'k * {depth}', str(pick([0, 0, 0, 8, 1])))}], B_tile)",
        ]
        if jump == "skip":
            self.line("if P[b, k % 8] < 2:")
            self.depth += 1
        for line in copies[:: pick([1, -1])]:
            self.line(line)
        use = pick(["product"] * 5 + ["registers", "changed", "sum"])
        if use == "changed":
            self.line("A_tile[0, 1] = 2")
        if use == "sum":
            with self.block(f"for i, j in T.Parallel({m}, {n}):"):
                a, b = self.point("A", "i", f"j % {depth}"), self.point("B", f"i % {depth}", "j")
                self.line(f"total[i, j] += A_tile[{a}] - B_tile[{b}]")
        else:
            if use == "registers":
                self.line("held = T.alloc_fragment(A_tile.shape, A_tile.dtype)")
                self.line("T.copy(A_tile, held)")
            left, clear = "held" if use == "registers" else "A_tile", pick([False, False, "k == 1"])
            self.line(f"T.gemm({left}, B_tile, total, {self.flips[0]}, {self.flips[1]}, clear_accum={clear})")
        self.depth -= jump == "skip"

    def finish(self, m, n):
        ending = self.random.choice(["store", "store", "staged", "rows", "add"])
        if ending == "rows":
            self.line(f"tops = T.alloc_fragment({m}, '{self.sums}')")
            self.line("T.reduce_max(total, tops, dim=1)")
            with self.block(f"for i, j in T.Parallel({m}, {n}):"):
                self.line("total[i, j] -= tops[i]")
        if ending == "staged":
            self.line(f"staged = T.alloc_shared(({m}, {n}), C.dtype)")
            self.line("T.copy(total, staged)")
        if ending == "add" and self.outputs[0].dtype == self.sums:
            self.line(f"T.atomic_add(C[b * {m}, 0], total)")
        else:
            self.line(f"T.copy({'staged' if ending == 'staged' else 'total'}, C[b * {m}, 0])")
