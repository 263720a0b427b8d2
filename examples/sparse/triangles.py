"""Count the triangles of a graph in one expression.

Try: python examples/sparse/triangles.py [graph.mtx]
"""

import argparse

import numpy as np
from rich.progress import Progress

import tilery
from tilery import sparse


def count_triangles(graph):
    """Each stored entry off the diagonal is an edge, whatever its direction and its value."""
    if graph.ndim != 2 or graph.shape[0] != graph.shape[1]:
        raise ValueError(f"an adjacency matrix must be square, but the shape is {graph.shape}")
    # Each edge points to its end of higher degree. A triangle then counts once, and no row is long.
    ends = graph.coords
    place = np.argsort(np.argsort(np.bincount(ends.ravel(), minlength=graph.shape[0])))
    low, high = np.sort(place[ends], axis=0)
    U = sparse.from_coords([low[low < high], high[low < high]], 1, graph.shape, "csr")
    U.values = 1  # An edge that was stored in both directions has been summed to 2.
    return int(tilery.evaluate("t = U(i,j) * U(i,k) * U(j,k)", U=U))


def random_graph(nodes, edges, seed=0):
    coords = nodes * np.random.default_rng(seed).random((2, edges)) ** 2
    return sparse.from_coords(coords.astype(int), 1, (nodes, nodes))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="an adjacency matrix; by default a random one")
    file = parser.parse_args(arguments).file
    try:
        with Progress(transient=True) as progress:
            progress.add_task("counting", total=None)
            count = count_triangles(sparse.read(file, "coo") if file else random_graph(10_000, 200_000))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{count} triangles")


if __name__ == "__main__":
    main()
