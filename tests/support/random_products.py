"""Random tiled products over a grid of blocks, near to and beyond the form that the CPU re-tiles."""

from support.random_pipelines import TYPES
from support.random_programs import Array, Program


class ProductProgram(Program):
    def _write(self):
        pick = self.random.choice
        dtype, sums = pick([*TYPES, ("float32", "float32"), ("float64", "float64")])
        m, n, depth = pick([2, 5, 16, 16, 32]), pick([3, 8, 16, 16, 32]), pick([2, 8, 16, 16, 32])
        down, across, steps, layers = pick([1, 2, 3, 5]), pick([1, 2, 3]), pick([1, 2, 3, 7]), pick([1, 1, 2])
        rows, columns, length = (
            max(size + pick([0, 0, 0, -1, -8, 8]), 1) for size in (m * down, n * across, depth * steps)
        )
        flips = [pick([False] * 5 + [True]), pick([False, True])]

        def ordered(operand, *pair):
            return pair[:: -1 if flips[operand] else 1]

        self.inputs = [
            Array("A", ordered(0, rows, length), dtype),
            Array("B", ordered(1, length, columns), dtype),
            Array("W", (2, *ordered(1, length, columns)), dtype),
        ]
        self.outputs = [Array("C", (layers, rows + pick([0, 0, m]), columns), pick([sums, sums, "float16"]))]
        grid = [("bx", across), ("by", down), ("bz", layers)][:: pick([1, 1, -1])]
        self.line(f"a = T.alloc_shared({ordered(0, m, depth)}, '{dtype}')")
        self.line(f"b = T.alloc_shared({ordered(1, depth, n)}, '{pick([dtype] * 7 + [sums])}')")
        self.line(f"total = T.alloc_fragment(({m}, {n}), '{sums}')")
        if self.random.random() < 0.08:
            self.line(f"T.annotate_safe_value({{A: {pick([1, 2])}, B: 1}})")
        clear = pick([False, False, False, "k == 0", "k == 0", "k % 2 == 0"])
        if not clear:
            self.line(f"T.fill(total, {pick([0] * 7 + [1])})")
        row = pick([f"by * {m}"] * 5 + [f"by * {m} - 3", f"by * {m} + bz * 4", "by", f"(by + bx) * {m}"])
        column = pick([f"bx * {n}"] * 5 + [f"bx * {n} + 2", f"({across - 1} - bx) * {n}", f"by * {n}"])
        along = [pick([f"k * {depth}"] * 7 + [f"(k + bz) * {depth}", f"k * {depth} - 1", "k"]) for _ in "ab"]
        counted = f"T.ceildiv(A.shape[{int(not flips[0])}], {depth})"
        count = pick([counted] * 3 + [steps, steps + 1, max(steps - 1, 1), "by + 1"])
        source = pick(["B[", "B[", "W[bz, ", "W[by % 2, "])
        with self.block(f"for k in T.Pipelined({count}, num_stages={pick([0, 2, 3])}):"):
            self.line(f"T.copy(A[{', '.join(ordered(0, row, along[0]))}], a)")
            if self.random.random() < 0.2:
                with self.block("for i, j in T.Parallel(*b.shape):"):
                    top, left = ordered(1, along[1], column)
                    self.line(f"b[i, j] = T.int32({source}{top} + i, {left} + j]) % 3")
            else:
                self.line(f"T.copy({source}{', '.join(ordered(1, along[1], column))}], b)")
            self.line(f"T.gemm(a, b, total, {flips[0]}, {flips[1]}, clear_accum={clear})")
        self.finish(m, n, sums)
        header = f"T.Kernel({', '.join(str(size) for _, size in grid)}, threads={pick([32, 64, 128])})"
        return self.function(f"{header} as ({', '.join(name for name, _ in grid)})")

    def finish(self, m, n, sums):
        pick, corner = self.random.choice, f"C[bz, by * {m}, bx * {n}]"
        each = f"for i, j in T.Parallel({m}, {n}):"
        change = pick([None, None, None, "biased", "rows", "scanned"])
        if change == "rows":
            self.line(f"tops = T.alloc_fragment({m}, '{sums}')")
            self.line("T.reduce_max(total, tops, dim=1)")
        if change == "scanned":
            self.line(f"T.cummax(total, dim={pick([0, 1])})")
        elif change:
            with self.block(each):
                self.line(f"total[i, j] -= {'tops[i]' if change == 'rows' else f'B[by, bx * {n} + j]'}")
        ending = pick(["copy", "copy", "loop", "guarded", "add"])
        if ending == "loop":
            with self.block(each):
                self.line(f"C[bz, by * {m} + i, bx * {n} + j] {pick(['=', '+='])} T.max(total[i, j], bx)")
        elif ending == "guarded":
            with self.block(f"if {pick(['bx <= by', 'A[by, bx] > 0'])}:"):
                self.line(f"T.copy(total, {corner})")
        elif ending == "add" and self.outputs[0].dtype == sums:
            self.line(f"T.atomic_add({pick([corner, f'C[0, by * {m}, 0]'])}, total)")
        else:
            self.line(f"T.copy(total, {corner})")
