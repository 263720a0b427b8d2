"""Seeded plain loop nests, written in the many ways that people write them, and some that only look regular.

Values stay small whole numbers, so every order of summation gives the same bits.
"""

import random

import numpy as np

import tilery

SIZES = (1, 2, 3, 5, 5, 7, 7, 8, 18)


class Nests:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.sizes = {name: rng.choice(SIZES + (0,) * (rng.random() < 0.3)) for name in "ijk"}
        if rng.random() < 0.4:
            self.sizes["k"] = self.sizes["j"]
        self.dynamic = [name for name in "ijk" if rng.random() < 0.25]
        self.dtype = rng.choice(["float32", "float32", "int32"])
        self.tensors = {}  # by name: axes, and whether it is a parameter
        self.ready = []  # those that hold values
        self.lines, self.declarations = [], []

    def chance(self, share):
        return self.random.random() < share

    def extent(self, axis):
        return f"n_{axis}" if axis in self.dynamic else str(self.sizes[axis])

    def shape(self, axes):
        return f"({''.join(f'{self.extent(axis)}, ' for axis in axes)})"

    def new(self, axes, *, may_be_scratch=False):
        name, axes = f"t{len(self.tensors)}", self.random.sample(list(axes), len(axes))
        self.tensors[name] = axes, not (may_be_scratch and self.chance(0.5))
        if self.tensors[name][1]:
            self.ready.append(name)
        else:
            self.declarations.append(f'{name} = T.alloc_buffer({self.shape(axes)}, "{self.dtype}")')
        return name

    def at(self, name, shift=0.0):
        def index(axis):
            if not self.chance(shift):
                return axis
            return self.random.choice(
                [f"{axis} - 1", f"{axis} + 1", f"{axis} // 2", "0", *self.same_as(axis)]
            )

        return f"{name}[{', '.join(map(index, self.tensors[name][0])) or '()'}]"

    def same_as(self, axis):
        return [other for other in self.bound if self.extent(other) == self.extent(axis)]

    def read(self, axes):
        """An element that depends on `axes`, of an input or of an earlier result."""
        earlier = [name for name in self.ready if set(self.tensors[name][0]) == set(axes)]
        return self.at(self.random.choice(earlier) if earlier and self.chance(0.5) else self.new(axes), 0.08)

    def some(self, axes):
        return [axis for axis in axes if self.chance(0.7)]

    def value(self, axes):
        first, second = self.read(axes), self.read(self.some(axes))
        counter = f'T.cast({self.random.choice(self.bound or "1")}, "{self.dtype}")'
        return self.random.choice(
            [first, first, f"({first} + {second})", f"T.max({first}, {second})", f"({first} - {counter})"]
        )

    def loops(self, axes, body):
        if len(axes) > 1 and self.chance(0.5):
            heads = [f"for {', '.join(axes)} in T.grid({', '.join(map(self.extent, axes))}):"]
        else:
            heads = [f"for {axis} in {self.range(axis, axes[:at])}:" for at, axis in enumerate(axes)]
        for head in reversed(heads):
            body = [head, *indented(body)]
        return body

    def range(self, axis, outer):
        stop = self.extent(axis)
        odd = [f"range(1, {stop})", f"range(0, {stop}, 2)", *(f"range({each} + 1)" for each in outer)]
        return self.random.choice(odd) if self.may_skip and self.chance(0.1) else f"T.serial({stop})"

    def guarded(self, axes, line):
        if not (axes and self.may_skip and self.chance(0.15)):
            return [line]
        condition = self.random.choice([f"{self.random.choice(axes)} % 2 == 0", f"{self.read(axes)} > 0"])
        return [f"if {condition}:", *indented([line])]

    def target(self, axes):
        """Where a nest writes. It may skip elements only of memory that holds values."""
        earlier = [name for name in self.ready if set(self.tensors[name][0]) == set(axes)]
        name = (
            self.random.choice(earlier)
            if earlier and self.chance(0.3)
            else self.new(axes, may_be_scratch=True)
        )
        self.may_skip = name in self.ready
        return name

    def update(self, cell, term):
        return self.random.choice(
            [f"{cell} += {term}"] * 5
            + [f"{cell} = {term} + {cell}", f"{cell} -= {term}", f"{cell} = T.max({cell}, {term})"]
            + [f"{cell} = {term} - {cell}", f"{cell} = {term} if {term} < {cell} else {cell}"]
        )

    def elementwise(self):
        self.bound = axes = self.random.sample("ijk", self.random.randint(1, 3))
        name = self.target(axes)
        line = f"{self.at(name, 0.1 * self.may_skip)} = {self.value(axes)}"
        return name, self.loops(axes, self.guarded(axes, line))

    def fold(self):
        self.bound = axes = self.random.sample("ijk", self.random.choice([1, 2, 2, 3, 3, 3]))
        cut = len(axes) - (1 if self.chance(0.8) else self.random.randint(1, len(axes)))
        outer, inner = axes[:cut], axes[cut:]
        name = self.target(outer)
        cell = self.at(name)
        term = f"{self.read(outer[:1] + inner)} * {self.read(outer[1:] + inner)}"
        term = f"({term})" if self.chance(0.7) else self.value(axes)
        style = self.random.choice(
            ["separate", "before", "variable", "array", *["first", "none"] * self.may_skip]
        )
        place = {"variable": f"v{name}", "array": f"v{name}[0]"}.get(style, cell)
        updates = self.guarded(axes, self.update(place, term))
        anyhow = self.random.sample(axes, len(axes))
        self.bound = outer
        start = f"{place} = {self.value(outer) if self.chance(0.3) else 0}"
        finish = [f"{cell} = {place} * 2 + {self.value(outer)}"] * (place != cell or self.chance(0.4))
        if style == "first":
            first = " and ".join(f"{axis} == 0" for axis in inner)
            return name, self.loops(anyhow, [f"if {first}:", *indented([start]), *updates]) + self.loops(
                outer, finish or ["pass"]
            )
        if style in ("separate", "none"):
            lines = self.loops(outer, [start]) * (style == "separate") + self.loops(anyhow, updates)
            return name, lines + self.loops(outer, finish or ["pass"])
        declaration = {
            "variable": [f'{place} = T.alloc_var("{self.dtype}")'],
            "array": [
                f'v{name} = T.{self.random.choice(["alloc_local", "alloc_buffer"])}((1,), "{self.dtype}")'
            ],
        }.get(style, [])
        is_carried = style == "variable" and self.chance(0.15)
        body = [start] * (not is_carried) + self.loops(inner, updates) + finish
        if self.chance(0.5):
            return name, declaration + self.loops(outer, body)
        return name, self.loops(outer, declaration + body)

    def rows(self):
        """Like a softmax: passes over each row, which feed one another."""
        row, column = self.bound = self.random.sample("ijk", 2)
        name = self.target([row, column])
        cell, body, current = self.at(name), [], self.read([row, column])
        for step in range(self.random.randint(1, 3)):
            total = f"s{name}_{step}"
            body.append(f'{total} = T.alloc_var("{self.dtype}", {self.random.choice([0, 1])})')
            inner = [f"e = {current}", self.update(total, "e")]
            if self.chance(0.5):
                inner.append(f"{cell} = e")
                current = cell
            body += [f"for {column} in range({self.extent(column)}):", *indented(inner)]
            current = f"T.min(T.max({current} - {total}, -4), 4)"
        return name, self.loops([row], body + self.loops([column], [f"{cell} = {current}"]))

    def scatter(self):
        row, column = self.bound = self.random.sample("ijk", 2)
        name, self.may_skip = self.new([row, column]), True
        place = f"T.int32({self.read([row, column])})"
        cell = f"{name}[{', '.join(place if axis == column else axis for axis in self.tensors[name][0])}]"
        body = [f"{cell} += {self.value([row, column])}"]
        if self.chance(0.4):
            body = [
                f"if {self.read([row, column])} > 1:",
                f"    {self.random.choice(['break', 'continue'])}",
                *body,
            ]
        return name, self.loops([row, column], body)

    def source(self):
        for _ in range(self.random.choice([1, 1, 2, 2, 3])):
            kinds = [self.elementwise] * 2 + [self.fold] * 5 + [self.rows] * 2 + [self.scatter]
            name, lines = self.random.choice(kinds)()
            self.lines += lines
            self.ready += [name] * (name not in self.ready)
        if not self.tensors[name][1]:
            self.bound = axes = self.tensors[name][0]
            self.may_skip = False
            self.lines += self.loops(axes, [f"{self.at(self.new(axes))} = {self.at(name)}"])
        for axis in self.dynamic:
            self.new(axis)
        parameters = [
            f'{name}: T.Tensor({self.shape(axes)}, "{self.dtype}")'
            for name, (axes, is_given) in self.tensors.items()
            if is_given
        ]
        sizes = [f'n_{axis} = T.dynamic("n_{axis}")' for axis in self.dynamic]
        body = indented(self.declarations + self.lines)
        return "\n".join([*sizes, "@T.prim_func", f"def nest({', '.join(parameters)}):", *body, ""])


def indented(lines):
    return [f"    {line}" for line in lines]


def random_nest(seed):
    """The source, the function and its arguments."""
    nests = Nests(seed)
    source = nests.source()
    rng = np.random.default_rng(seed)
    arrays = [
        np.asarray(rng.integers(-3, 4, [nests.sizes[axis] for axis in axes]), nests.dtype)
        for axes, is_given in nests.tensors.values()
        if is_given
    ]
    return source, tilery.from_source(source), arrays
