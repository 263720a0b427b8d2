"""Checks which entries a random expression stores, that absent ones annihilate NaN, and `out=`."""

from dataclasses import replace

import numpy as np

import tilery
from support.random_notation import INDICES, expected
from support.sparse_layouts import checked_dense
from tilery import sparse


def stored(operand):
    if not isinstance(operand, sparse.Tensor):
        return np.ones(np.shape(operand), bool)
    found = np.zeros(operand.shape, bool)
    found[tuple(operand.coords)] = True
    return found


def present_and_nan(case, operands):
    """Where the result has entries, and where they are NaN."""
    total = case.value.uses()

    def spread(array, indices):
        own = "".join(sorted(set(indices)))
        array = np.einsum(f"{indices}->{own}", array)
        return np.expand_dims(array, [k for k, index in enumerate(INDICES) if index not in own])

    def evaluate(node):
        if node.op == "number":
            return np.True_, np.False_
        parts = [evaluate(part) for part in node.parts]
        if not parts:
            operand = operands[node.op]
            values = operand.to_dense() if isinstance(operand, sparse.Tensor) else operand
            present, nan = spread(stored(operand), node.indices), spread(np.isnan(values), node.indices)
        elif len(parts) == 2:
            present = parts[0][0] | parts[1][0] if node.op in "+-" else parts[0][0] & parts[1][0]
            nan = (parts[0][1] | parts[1][1]) & present
        else:
            present, nan = parts[0][0] | (node.op in ("exp", "cos")), parts[0][1]
        done = [index for index, count in node.uses().items() if count == total[index]]
        axes = tuple(INDICES.index(index) for index in done if index not in case.result.indices)
        return (present.any(axes, keepdims=True), nan.any(axes, keepdims=True)) if axes else (present, nan)

    return [np.einsum(f"{INDICES}->{case.result.indices}", each) for each in evaluate(case.value)]


def check(case, target, rng):
    case = replace(case, accumulates=False)
    operands = {name: replace(each, through_scipy=False).made() for name, each in case.used.items()}
    formats = {name: each.format for name, each in case.used.items()} | {"R": case.format}
    kernel = tilery.compile(
        case.text,
        formats=formats,
        dtype={name: each.dtype for name, each in operands.items()},
        index_dtype={name: each.index_dtype for name, each in case.used.items()},
        target=target,
    )
    want, bound = expected(case)

    def dense(result):
        return checked_dense(result) if isinstance(result, sparse.Tensor) else result

    result = kernel(**operands)
    first = dense(result).copy()
    assert first.dtype == want.dtype
    assert np.all(np.abs(first - want) <= 1e-5 * bound), f"got {first.tolist()}\nnot {want.tolist()}"
    # A sum of nothing but dense operands counts as present, even over an empty index.
    if any(0 in each.shape for each in operands.values()):
        return
    is_tensor = isinstance(result, sparse.Tensor)
    if is_tensor and result.format.levels[-1] != "d" and not result.format.block:
        np.testing.assert_array_equal(stored(result), present_and_nan(case, operands)[0])

    values = result.values if is_tensor else result
    values[...] = 77
    assert kernel(**operands, out=result) is result
    assert values is (result.values if is_tensor else result)
    np.testing.assert_array_equal(dense(result), first)

    if is_tensor:
        other = sparse.asarray((rng.random(want.shape) < 0.4).astype(want.dtype), case.format)
        other = other.astype(index_dtype=result.index_dtype)
        np.testing.assert_array_equal(dense(kernel(**operands, out=other)), first)

    for operand in operands.values():
        values = (operand.values if isinstance(operand, sparse.Tensor) else operand).reshape(-1)
        if values.dtype.kind in "fc" and len(values) and rng.random() < 0.6:
            values[rng.integers(len(values))] = np.nan
    np.testing.assert_array_equal(np.isnan(dense(kernel(**operands))), present_and_nan(case, operands)[1])
