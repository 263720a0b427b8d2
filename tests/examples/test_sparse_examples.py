import numpy as np
import pytest
from numpy.testing import assert_allclose

from examples.sparse import conjugate_gradients, cp_decomposition, pagerank, triangles
from tilery import sparse


def test_conjugate_gradients(rng):
    A, b = conjugate_gradients.poisson(9), rng.random(81)
    x, _ = conjugate_gradients.conjugate_gradients(A, b, 1e-12)
    assert_allclose(x, np.linalg.solve(A.to_dense(), b), rtol=1e-10)


def test_pagerank():
    graph = pagerank.random_web(40, 60)
    links = (graph.to_dense() != 0) * 1.0
    links[links.sum(1) == 0] = 1
    steps = links / links.sum(1, keepdims=True)
    expected = np.linalg.solve(np.eye(40) - 0.85 * steps.T, np.full(40, 0.15 / 40))
    assert_allclose(pagerank.pagerank(graph), expected, atol=1e-10)


def test_triangles():
    graph = triangles.random_graph(50, 500)
    edges = ((graph.to_dense() + graph.to_dense().T) != 0) * (1 - np.eye(50, dtype=int))
    assert triangles.count_triangles(graph) == np.trace(edges @ edges @ edges) // 6 > 0


def test_cp_decomposition():
    X = cp_decomposition.random_low_rank((12, 10, 8), 2, 0.5)
    factors, fit = cp_decomposition.cp_decomposition(X, 3, 50)
    error = np.linalg.norm(np.einsum("ir,jr,kr->ijk", *factors) - X.to_dense()) / np.linalg.norm(X.values)
    assert error < 1e-3 and fit == pytest.approx(1 - error, abs=1e-6)


@pytest.mark.parametrize(
    "example, words",
    [
        (conjugate_gradients, "solved"),
        (pagerank, "page"),
        (triangles, "triangles"),
        (cp_decomposition, "fits"),
    ],
)
def test_each_runs_alone_or_on_a_file(example, words, tmp_path, capsys):
    sparse.write(tmp_path / "a.mtx", conjugate_gradients.poisson(4))
    for arguments in ([], [str(tmp_path / "a.mtx")]):
        example.main(arguments)
        assert words in capsys.readouterr().out
    with pytest.raises(SystemExit):
        example.main([str(tmp_path / "none.mtx")])
