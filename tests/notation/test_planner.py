"""The stages and loop orders that are chosen, which decide how cost grows."""

import itertools

import numpy as np
import pytest

from tilery.formats import Format
from tilery.notation import parse
from tilery.notation.planner import plan
from tilery.notation.terms import Read, Tensor, term_of


def stages(text, **formats):
    """Each as its loops and method. Matrices are CSR unless named."""
    assignment = parse(text)
    ranks = {assignment.result.name: len(assignment.result.indices), **assignment.operands}
    tensors = {
        name: Tensor(
            name, Format.parse(formats.get(name, "csr" if rank == 2 else "dense"), rank), np.dtype(float)
        )
        for name, rank in ranks.items()
    }
    result = Read(tensors[assignment.result.name], assignment.result.indices)
    found = plan(result, term_of(assignment, tensors))
    return [f"{''.join(stage.loops)} {stage.method.name.lower()}" for stage in found]


@pytest.mark.parametrize(
    "text, formats, want",
    [
        ("y(i) = A(i,j) * x(j) + b(i)", {}, ["i dense"]),
        ("y(i) = A(i,j) * x(j)", {"A": "csc"}, ["ji dense"]),
        ("Y(i,k) = A(i,j) * X(j,k)", {"X": "dense", "Y": "dense"}, ["ik dense"]),
        ("C(i,j) = A(i,k) * B(k,j)", {}, ["ikj workspace"]),
        ("C(i,j) = A(i,k) * B(k,j)", dict.fromkeys("ABC", "csc"), ["jki workspace"]),
        ("C(i,j) = A(i,k) * B(j,k)", {}, ["jk sort", "ikj workspace"]),
        ("C(i,j) = A(k,i) * B(k,j)", {}, ["ki sort", "ikj workspace"]),
        ("C(i,j) = A(i,j) + B(j,i)", {}, ["ji sort", "ij direct"]),
        ("C(i,j) = A(j,i) + B(j,i)", {}, ["ji sort"]),
        ("C(i,j) = U(i,k) * V(j,k) * A(i,j)", {"U": "dense", "V": "dense"}, ["ij direct"]),
        ("C(i,j) = A(i,j) * exp(U(i,k) * V(j,k))", {"U": "dense", "V": "dense"}, ["ij direct"]),
        ("t = A(i,j) * A(j,k) * A(i,k)", {}, ["i dense"]),
        ("A(i,r) = B(i,k,l) * C(k,r) * D(l,r)", {"B": "csf"} | dict.fromkeys("ACD", "dense"), ["ir dense"]),
        ("y(i) = A(i,j) * B(j,k) * x(k)", {}, ["j dense", "i dense"]),
        ("y(j) = A(i,j) * A(i,k) * x(k) + x(j)", {}, ["ij dense", "j dense"]),
        ("D(i,j) = A(i,k) * B(k,j) + C(i,j)", {}, ["ikj workspace", "ij direct"]),
    ],
)
def test_the_asymptotically_best_nest_is_chosen(text, formats, want):
    assert stages(text, **formats) == want


def test_a_chain_of_products_is_split_into_pairs():
    found = stages("D(i,j) = A(i,k) * B(k,l) * C(l,j)")
    assert [len(each.split()[0]) for each in found] == [3, 3]
    chain = " * ".join(f"A({a},{b})" for a, b in itertools.pairwise("abcdefghijklmnop"))
    assert [each.split()[1] for each in stages(f"y(a) = {chain} * x(p)")] == ["dense"] * 15


def test_the_names_of_indices_do_not_matter():
    for i, j, k in itertools.permutations("ijk"):
        assert stages(f"C({i},{j}) = B({k},{j}) * A({i},{k})") == [f"{i}{k}{j} workspace"]
