"""Random chains of tile operations on wrapping integers, of any rank and scope."""

import math

from support.random_integers import INTEGERS, IntegerProgram
from support.random_programs import Array

SIZES = [1, 2, 3, 4, 4, 5, 8, 8, 16, 16, 20, 32]
FOLDS = ["sum", "sum", "max", "min", "bitand", "bitor", "bitxor"]


class ChainProgram(IntegerProgram):
    def statement(self):
        """Each step takes the newest tile, and gives it or another."""
        pick = self.random.choice
        steps = [self.fold, self.fold, self.running, self.transposed, self.viewed, self.mapped, self.mapped]
        steps += [self.sliced, self.sliced, self.reduced, self.added, self.moved, self.repeated]
        tile = self.loaded([pick(SIZES) for _ in range(pick([1, 2, 2, 2]))] + pick([[], [], [2], [3], [4]]))
        for _ in range(self.random.randint(1, 3)):
            tile = pick(steps)(tile)
        self.line(f"T.copy({tile.name}, {self.output(*tile.shape)}[b, {'0, ' * len(tile.shape)}])")

    def tile(self, shape, dtype=None):
        tile = Array(self.fresh("tile"), tuple(shape), dtype or self.random.choice(INTEGERS))
        scope = self.random.choice(["fragment", "fragment", "shared"])
        self.line(f"{tile.name} = T.alloc_{scope}({tile.shape}, '{tile.dtype}')")
        return tile

    def loaded(self, shape, dtype=None):
        pick = self.random.choice
        tile = self.tile(shape, dtype)
        source = self.output(
            *(size + pick([0, 0, 0, 8, 1]) for size in shape), dtype=pick([tile.dtype, None])
        )
        starts = ", ".join(pick(["0", "0", "0", "b", "b * 4", "b - 1"]) for _ in shape)
        self.line(f"T.copy({source}[b, {starts}], {tile.name})")
        return tile

    def moved(self, tile):
        other = self.tile(tile.shape)
        self.line(f"T.copy({tile.name}, {other.name})")
        return other

    def fold(self, tile):
        pick = self.random.choice
        dim = self.random.randrange(len(tile.shape))
        shape = [*tile.shape[:dim], *pick([[], [], [1]]), *tile.shape[dim + 1 :]] or [1]
        clear, dtype = pick([True, True, False]), pick([tile.dtype, tile.dtype, None])
        total = (self.tile if clear else self.loaded)(shape, dtype)
        self.line(f"T.reduce_{pick([*FOLDS, 'absmax'])}({tile.name}, {total.name}, dim={dim}, clear={clear})")
        return total

    def running(self, tile):
        pick = self.random.choice
        result = self.tile(tile.shape, tile.dtype) if self.random.random() < 0.5 else tile
        options = f"dim={self.random.randrange(len(tile.shape))}, reverse={pick([False, True])}"
        self.line(f"T.{pick(['cumsum', 'cummax'])}({tile.name}, {result.name}, {options})")
        return result

    def transposed(self, tile):
        if len(tile.shape) < 2:
            return self.moved(tile)
        *others, rows, columns = tile.shape
        is_in_place = rows == columns and self.random.random() < 0.5
        result = tile if is_in_place else self.tile([*others, columns, rows])
        self.line(f"T.transpose({tile.name}, {result.name})")
        return result

    def viewed(self, tile):
        pick, size = self.random.choice, math.prod(tile.shape)
        first = pick([n for n in (1, 2, 3, 4, 8) if size % n == 0])
        dtype = pick([tile.dtype] * 3 + ["uint8", "int8"])
        view = Array(self.fresh("view"), (first, size // first), dtype)
        if dtype == tile.dtype or "64" in tile.dtype:  # Some targets narrow 64 bits, which changes the size.
            self.line(f"{view.name} = T.reshape({tile.name}, {view.shape})")
            return Array(view.name, view.shape, tile.dtype)
        view = Array(view.name, (first, size // first * int(tile.dtype.lstrip("uint")) // 8), dtype)
        self.line(f"{view.name} = T.view({tile.name}, {view.shape}, '{dtype}')")
        return view

    def reading(self, tile, counters):
        """An element of `tile`, at indices that follow from the counters and their extents."""
        indices = []
        for axis, size in enumerate(tile.shape):
            name, extent = self.random.choice([counters[axis % len(counters)]] * 3 + counters)
            forms = [name] * 5 + [f"{size - 1} - {name}", f"{name} // 2"] if extent <= size else []
            indices.append(self.random.choice([*forms, f"({name} + b) % {size}", f"{name} % {size}"]))
        return f"{tile.name}[{', '.join(indices)}]"

    def mapped(self, tile):
        pick = self.random.choice
        result = self.loaded(
            pick([tile.shape, tile.shape, tile.shape[::-1], (*tile.shape[:2], pick([2, 8]))])
        )
        counters, loop = self.over(result.shape)
        pairs, cell = list(zip(counters, result.shape, strict=True)), f"{result.name}[{', '.join(counters)}]"
        with loop:
            self.line(f"{cell} {pick(['=', '+=', '^='])} {self.reading(tile, pairs)}")
            if self.random.random() < 0.4:
                self.readable = [lambda names: self.reading(tile, pairs)]
                self.nest(counters, 1, lambda names: self.assign(cell, names))
                self.readable = []
        return result

    def sliced(self, tile):
        """A copy between boxes, which may overlap, and whose places and sizes may be run-time values."""
        pick = self.random.choice
        result = (
            tile
            if self.random.random() < 0.4
            else self.loaded([pick(SIZES) for _ in tile.shape[:2]] + [*tile.shape[2:]])
        )
        sources, targets = [], []
        for sizes in zip(tile.shape, result.shape, strict=True):
            most = pick([min(sizes), self.random.randint(1, min(sizes))])
            varying = [f"T.min(b * 3 + 1, {most})", f"T.int32(A[b, 1] & 63) % {most + 1}"]
            extent = pick([most] * 4 + varying * (most > 1))
            for box, size in zip((sources, targets), sizes, strict=True):
                start = pick([0, size - most, f"b * {size - most}", self.random.randint(0, size - most)])
                box.append(f"{start}:{start} + {extent}")
        source, target = f"{tile.name}[{', '.join(sources)}]", f"{result.name}[{', '.join(targets)}]"
        self.line(f"T.copy({source}, {target})")
        return result

    def reduced(self, tile):
        pick, reducer = self.random.choice, self.fresh("reducer")
        axes = [axis for axis in range(len(tile.shape)) if self.random.random() < 0.5]
        axes = axes[:: pick([1, 1, -1])]
        result = self.tile([tile.shape[axis] for axis in axes] or [1], pick([tile.dtype, None]))
        self.line(f"{reducer} = T.alloc_reducer({result.shape}, '{result.dtype}', op='{pick(FOLDS)}')")
        self.line(f"T.reducer_init({reducer}{pick(['', '', ', 5'])})")
        counters, loop = self.over(tile.shape)
        at = ", ".join(counters[axis] + pick(["", "", "", " // 2"]) for axis in axes) or "0"
        update = f"T.reducer_update({reducer}[{at}], {tile.name}[{', '.join(counters)}])"
        with loop:
            self.nest(counters, pick([0, 0, 1]), lambda names: self.line(update))
        self.line(f"T.finalize_reducer({reducer}, {result.name})")
        return result

    def added(self, tile):
        pick = self.random.choice
        if math.prod(tile.shape) > 1:  # One element is updated once by each thread.
            starts = ", ".join(pick(["0", "0", "b", "b - 2"]) for _ in tile.shape)
            total = f"{self.output(*tile.shape)}[{pick(['b', '0'])}, {starts}]"
            self.line(f"T.atomic_{pick(['add', 'max', 'min'])}({total}, {tile.name})")
        return tile

    def repeated(self, tile):
        """A loop that carries the tile from one step to the next."""
        pick, k = self.random.choice, self.fresh("k")
        loop = pick(
            ["serial(3)", "serial(b * 2)", "unroll(2)", f"Pipelined(4, num_stages={pick([1, 2, 3])})"]
        )
        with self.block(f"for {k} in T.{loop}:"):
            piece = self.tile(tile.shape)
            source = self.output(3, *tile.shape, dtype=piece.dtype)
            self.line(f"T.copy({source}[b, {k}, {'0, ' * len(tile.shape)}], {piece.name})")
            step = pick([self.fold, self.running, self.transposed, self.sliced, self.viewed])
            for other in (piece, step(pick([piece, tile]))):
                other = self.moved(other) if other is tile or other.name.startswith("view") else other
                counters, inner = self.over(tile.shape)
                with inner:
                    value = self.reading(other, list(zip(counters, tile.shape, strict=True)))
                    self.line(f"{tile.name}[{', '.join(counters)}] += {value}")
        return tile
