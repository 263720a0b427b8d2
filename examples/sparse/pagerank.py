"""PageRank by power iteration, with index notation written as Python operators.

Try: python examples/sparse/pagerank.py [graph.mtx]
"""

import argparse
import math

import numpy as np
from rich.progress import track

from tilery import sparse


def pagerank(graph, damping=0.85, tolerance=1e-10):
    """Each stored entry (i, j) is a link from page i to page j. A page with no links leads to every page."""
    count = graph.shape[0]
    i, j = sparse.index_vars("i j")
    # By columns, so that each page gathers from those that link to it.
    links = sparse.from_coords(graph.coords, 1.0, graph.shape, "csc")
    degree = sparse.zeros(count)
    degree[i] = links[i, j]
    is_dead_end = degree.values == 0
    degree.values[is_dead_end] = 1

    rank, share = sparse.asarray(np.full(count, 1 / count)), sparse.zeros(count)
    # Each step shrinks the error by the damping at least.
    for _ in track(range(math.ceil(math.log(tolerance / 2, damping))), "ranking", transient=True):
        jump = (1 - damping + damping * rank.values[is_dead_end].sum()) / count
        share[i] = damping * rank[i] / degree[i]
        rank[j] = links[i, j] * share[i] + jump
    return rank.values


def random_web(pages, links, seed=0):
    """A few pages get most of the links."""
    rng = np.random.default_rng(seed)
    coords = [rng.integers(pages, size=links), (pages * rng.random(links) ** 4).astype(int)]
    return sparse.from_coords(coords, 1.0, (pages, pages))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="an adjacency matrix; by default a random one")
    file = parser.parse_args(arguments).file
    try:
        rank = pagerank(sparse.read(file, "coo") if file else random_web(20_000, 200_000))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for page in np.argsort(-rank)[:5]:
        print(f"page {page}: {rank[page]:.6f}")


if __name__ == "__main__":
    main()
