"""Random index expressions on random formats, and what NumPy says that they give.

Run any number of them, from the folder tests:  python -m support.random_notation FIRST_SEED COUNT [TARGET]
"""

import math
import sys
import traceback
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

import tilery
from support.sparse_layouts import DTYPES, checked_dense, level_strings, random_array
from tilery import sparse

INDICES = "ijkl"
# Each takes any value and keeps it moderate.
FUNCTIONS = {
    "abs": np.abs,
    "conj": np.conj,
    "real": np.real,
    "square": np.square,
    "exp": np.exp,
    "cos": np.cos,
}
OPERATORS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.true_divide}


@dataclass(frozen=True)
class Node:
    op: str  # a tensor's name, "number", "neg", an operator or a function
    parts: tuple = ()
    indices: str = ""
    value: object = None

    def __str__(self):
        if self.op in OPERATORS:
            return f"({self.parts[0]} {self.op} {self.parts[1]})"
        if self.parts:
            return f"{'-' if self.op == 'neg' else self.op}({self.parts[0]})"
        if self.op == "number":
            return str(self.value)
        return f"{self.op}({','.join(self.indices)})" if self.indices else self.op

    def leaves(self):
        return [leaf for part in self.parts for leaf in part.leaves()] if self.parts else [self]

    def uses(self):
        return Counter(index for leaf in self.leaves() for index in leaf.indices)


@dataclass(frozen=True)
class Operand:
    array: np.ndarray
    format: str | None  # None for a plain NumPy array
    index_dtype: str = "int32"
    through_scipy: bool = False
    is_divisor: bool = False

    def made(self):
        if self.format is None:
            return self.array.copy()
        tensor = sparse.asarray(self.array.copy(), self.format, index_dtype=self.index_dtype)
        return tensor.to_scipy() if self.through_scipy else tensor


@dataclass(frozen=True)
class Case:
    result: Node
    value: Node
    operands: dict
    format: str | None
    accumulates: bool

    @property
    def text(self):
        return f"{self.result} {'+=' if self.accumulates else '='} {self.value}"

    @property
    def used(self):
        names = [leaf.op for leaf in self.value.leaves()] + ["R"] * self.accumulates
        return {name: self.operands[name] for name in names if name != "number"}

    @property
    def extents(self):
        tensors = [leaf for leaf in self.value.leaves() if leaf.indices]
        pairs = [zip(leaf.indices, self.operands[leaf.op].array.shape, strict=True) for leaf in tensors]
        return {index: extent for each in pairs for index, extent in each}

    def __str__(self):
        lines = [f"{self.text}   -> {self.format}"]
        for name, each in self.used.items():
            through = " through SciPy" * each.through_scipy
            kind = f"{each.format} {each.array.dtype} {each.index_dtype}{through}"
            lines.append(f"  {name}: {kind} {each.array.shape} {shown(each.array)}")
        return "\n".join(lines)


def shown(array):
    return array.tolist() if array.size <= 200 else f"{np.count_nonzero(array)} nonzeros"


def draw_format(rng, shape):
    if len(shape) == 2 and rng.random() < 0.35:
        rows, columns = (rng.choice([k for k in (1, 2, 3) if extent % k == 0]) for extent in shape)
        return str(rng.choice(["csr", "csr", "csc", "coo", f"bsr:{rows}x{columns}"]))
    if not shape:
        return "dense"
    levels = (
        rng.choice(level_strings(len(shape)))
        if rng.random() < 0.5
        else "".join(rng.choice([*"dss"], len(shape)))
    )
    order = rng.permutation(len(shape)) if rng.random() < 0.6 else range(len(shape))
    return f"{levels}:{','.join(map(str, order))}"


def draw_case(seed):
    rng = np.random.default_rng(seed)
    while not is_moderate(case := _draw_case(rng)):
        pass
    return case


def is_moderate(case, limit=1e30):
    """Whether no term can overflow, in whatever order they are added."""
    with np.errstate(all="ignore"):
        return expected(case)[1].max(initial=0) < limit


def _draw_case(rng):
    names = INDICES[: rng.choice([1, 2, 3, 4], p=[0.1, 0.3, 0.4, 0.2])]
    # Equal extents let a tensor appear again with other indices.
    sizes = rng.choice([0, 1, 2, 3, 4, 6, 9, 19], 4, p=[0.02, 0.06, 0.1, 0.22, 0.25, 0.25, 0.07, 0.03])
    extents = dict(zip(INDICES, [min(sizes[0], 9)] * 4 if rng.random() < 0.3 else sizes, strict=True))
    usual_dtype, usual_width = rng.choice([*DTYPES, "float64"]), rng.choice(["int32", "int64"])
    operands = {}

    def add_operand(name, indices, is_divisor=False):
        shape = tuple(extents[index] for index in indices)
        dtype = usual_dtype if rng.random() < 0.9 else rng.choice(DTYPES)
        if is_divisor:
            operands[name] = Operand(
                np.asarray(rng.choice([-2, -1, 1, 2, 4], shape), dtype), None, is_divisor=True
            )
        else:
            array = random_array(rng, shape, rng.choice([0, 0.1, 0.3, 0.3, 0.6, 0.6, 1]), dtype)
            format = draw_format(rng, shape) if rng.random() < 0.8 else None
            width = usual_width if rng.random() < 0.9 else rng.choice(["int32", "int64"])
            operands[name] = Operand(array, format, str(width), bool(format and shape and rng.random() < 0.1))
        return Node(name, indices=indices)

    def tensor(is_divisor=False):
        rank = rng.choice(5, p=[0.04, 0.26, 0.48, 0.19, 0.03])
        repeats = rng.random() < 0.1
        indices = "".join(rng.choice([*names], rank if repeats else min(rank, len(names)), replace=repeats))
        shape = tuple(extents[index] for index in indices)
        again = [name for name, each in operands.items() if each.array.shape == shape]
        if again and not is_divisor and rng.random() < 0.25:
            return Node(str(rng.choice(again)), indices=indices)
        return add_operand(chr(ord("A") + len(operands)), indices, is_divisor)

    def tree(count):
        if count > 1:
            left = rng.integers(1, count)
            node = Node(str(rng.choice([*"+-***"])), (tree(left), tree(count - left)))
        elif rng.random() < 0.08:
            return Node("number", value=[0, 1, 2, 0.5, 2j][rng.choice(5, p=[0.1, 0.2, 0.4, 0.25, 0.05])])
        else:
            node = tensor()
            if rng.random() < 0.04:
                node = Node(str(rng.choice(["exp", "cos"])), (node,))
        if node.uses() and rng.random() < 0.14:
            return Node(
                str(rng.choice(["neg", "neg", "abs", "conj", "real", "square"][: 6 - (count > 1)])), (node,)
            )
        if rng.random() < 0.04:
            divisor = tensor(is_divisor=True) if rng.random() < 0.7 else Node("number", value=2)
            # The divisor brings no index of its own, whose sum could be zero.
            return Node("/", (node, divisor)) if divisor.uses().keys() <= node.uses().keys() else node
        return node

    value = tree(rng.choice([1, 2, 3, 4, 5], p=[0.12, 0.38, 0.28, 0.15, 0.07]))
    while not value.uses():
        value = tree(2)
    kept = [index for index in rng.permutation(sorted(value.uses())) if rng.random() < 0.65]
    result = Node("R", indices="".join(kept))
    format = draw_format(rng, [extents[index] for index in kept]) if kept and rng.random() < 0.65 else None
    case = Case(result, value, operands, format, False)
    if rng.random() < 0.1:
        array = random_array(rng, [extents[index] for index in kept], 0.4, expected(case)[0].dtype)
        return replace(
            case, operands=operands | {"R": Operand(array, format, str(usual_width))}, accumulates=True
        )
    return case


def expected(case):
    """The result, and a bound on the sizes of the terms that were added to give it."""
    total = case.value.uses()

    def evaluate(node, as_bound, summed=True):
        """Axis k of the result is INDICES[k], and has extent 1 unless the index is free."""
        parts = [evaluate(part, as_bound) for part in node.parts]
        if node.op == "number":
            return abs(node.value) if as_bound else node.value
        if node.op in OPERATORS:
            value = OPERATORS["+" if as_bound and node.op == "-" else node.op](*parts)
            value = value.item() if all(leaf.op == "number" for leaf in node.leaves()) else value
        elif node.op == "neg":
            value = parts[0] if as_bound else -parts[0]
        elif as_bound and node.op == "exp":  # Its argument is a sum of whole numbers, and so exact.
            value = np.maximum(np.abs(np.exp(evaluate(node.parts[0], False) + np.float64(0))), 1)
        elif parts:
            value = 1 + parts[0] if as_bound and node.op == "cos" else FUNCTIONS[node.op](parts[0])
        else:
            array, own = case.operands[node.op].array, "".join(sorted(set(node.indices)))
            array = np.einsum(
                f"{node.indices}->{own}", np.abs(array).astype(np.float64) if as_bound else array
            )
            value = np.expand_dims(array, [k for k, index in enumerate(INDICES) if index not in own])
        # An index is summed in the smallest part that holds all its uses. Summing again changes nothing.
        done = [index for index, count in node.uses().items() if count == total[index]]
        axes = tuple(INDICES.index(index) for index in done if index not in case.result.indices)
        return value.sum(axes, keepdims=True, dtype=value.dtype) if axes and summed else value

    def whole(as_bound):
        value = evaluate(case.value, as_bound)
        if case.accumulates:
            value = value + evaluate(case.result, as_bound, summed=False)
        return np.einsum(f"{INDICES}->{case.result.indices}", value)

    return np.asarray(whole(False)), np.asarray(whole(True))


def relative_tolerance(case, largest):
    """Small whole numbers add exactly, so only a function that rounds, or a large sum, needs any."""
    types = {operand.array.dtype.char for operand in case.used.values()}
    has_complex = "2j" in case.text or types & set("FD")
    if not (
        "exp" in case.text or "cos" in case.text or ("abs" in case.text and has_complex) or largest > 2**16
    ):
        return 0
    terms = math.prod(extent for index, extent in case.extents.items() if index not in case.result.indices)
    return np.finfo("f" if types & set("fF") else "d").eps * (50 + terms)


def enlarged(case, seed):
    """The same kernel on operands that are large enough to be cut into chunks, with uneven fibers."""
    rng = np.random.default_rng([seed, 1])
    cells, shapes = rng.choice([20_000, 200_000]), [each.array.shape for each in case.used.values()]
    spaces = [np.maximum(shape, 1) for shape in (tuple(case.extents.values()), *shapes) if shape]
    factor = max(min(int((cells / space.prod()) ** (1 / len(space))) for space in spaces), 1)

    def grown(operand):
        shape = tuple(extent * factor for extent in operand.array.shape)
        if operand.is_divisor:
            return replace(operand, array=np.asarray(rng.choice([-2, 1, 4], shape), operand.array.dtype))
        density = rng.choice([0.003, 0.05, 0.5, 1])
        if shape and rng.random() < 0.5:
            density = density * 4 * rng.random(shape[:1] + (1,) * (len(shape) - 1)) ** 4
        return replace(operand, array=random_array(rng, shape, density, operand.array.dtype))

    larger = replace(case, operands={name: grown(operand) for name, operand in case.used.items()})
    # Where an int32 part wraps inside a wider whole, the order of the operations would show.
    types = {operand.array.dtype.name for operand in case.used.values()} | {expected(case)[0].dtype.name}
    limit = 2**31 if "int32" in types and len(types) > 1 else 1e30
    return larger if is_moderate(larger, limit) else case


def cases_of(seed, target):
    case = draw_case(seed)
    return [case] if target == "interpreter" else [case, enlarged(case, seed)]


def check(case, target):
    want, bound = expected(case)
    operands = {name: operand.made() for name, operand in case.used.items()}
    formats = {"R": case.format} if case.format else None
    got = tilery.evaluate(case.text, formats=formats, target=target, **operands)
    assert isinstance(got, sparse.Tensor) == bool(case.format)
    if case.format:
        assert got.format == case.format
        got = checked_dense(got)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), (
        f"{got.dtype} {got.shape}, not {want.dtype} {want.shape}"
    )

    tolerance = relative_tolerance(case, bound.max(initial=0)) * bound if want.dtype.kind != "i" else 0
    assert np.all(np.abs(got - want) <= tolerance), f"got {shown(got)}\nnot {shown(want)}"
    for name, operand in operands.items():
        if name != "R":
            np.testing.assert_array_equal(sparse.asarray(operand).to_dense(), case.operands[name].array)


def _fails(case, target):
    try:
        check(case, target)
    except Exception as error:
        return type(error)


def _smaller_trees(node):
    for k, part in enumerate(node.parts[: 1 if node.op == "/" else 2]):
        yield part
        for smaller in _smaller_trees(part):
            yield replace(node, parts=(*node.parts[:k], smaller, *node.parts[k + 1 :]))


def _simpler_cases(case):
    yield replace(case, accumulates=False) if case.accumulates else None
    for value in _smaller_trees(case.value):
        yield (
            replace(case, value=value)
            if value.uses() and set(case.result.indices) <= value.uses().keys()
            else None
        )
    yield replace(case, format=None) if case.format and not case.accumulates else None
    for name, each in case.used.items():
        if each.format and name != "R":
            yield replace(case, operands=case.operands | {name: Operand(each.array, None)})


def shrink(case, target):
    kind = _fails(case, target)
    while simpler := next(
        (each for each in _simpler_cases(case) if each and _fails(each, target) is kind), None
    ):
        case = simpler
    return case


def main(first, count, target="cpu"):
    seeds = range(int(first), int(first) + int(count))
    failures = 0
    for seed in seeds:
        if failing := [case for case in cases_of(seed, target) if _fails(case, target)]:
            failures += 1
            case = shrink(failing[0], target)
            print(f"seed {seed}: {case}")
            try:
                check(case, target)
            except Exception:
                print(traceback.format_exc(limit=-2), flush=True)
    print(f"seeds {seeds[0]} to {seeds[-1]} on {target}: {len(seeds) - failures} passed, {failures} failed")
    return failures


if __name__ == "__main__":
    sys.exit(min(main(*sys.argv[1:]), 1))
