"""Approximate a sparse tensor by a sum of outer products (CP), with alternating least squares.

Nearly all the time goes to MTTKRP: the tensor times every factor but one.

Try: python examples/sparse/cp_decomposition.py [tensor.tns] [--rank 16]
"""

import argparse
import functools

import numpy as np
from rich.progress import track

import tilery
from tilery import sparse


def mttkrp(X, factors, mode):
    """For mode 0 of three, this is "M(i0,r) = X(i0,i1,i2) * F1(i1,r) * F2(i2,r)"."""
    others = [other for other in range(X.ndim) if other != mode]
    indices = ",".join(f"i{axis}" for axis in range(X.ndim))
    text = f"M(i{mode},r) = X({indices})" + "".join(f" * F{other}(i{other},r)" for other in others)
    return tilery.evaluate(text, X=X, **{f"F{other}": factors[other] for other in others})


def cp_decomposition(X, rank, sweeps=25, seed=0):
    """Returns a matrix of `rank` columns for each mode, and the fit: 1 - |X - model| / |X|."""
    modes = range(X.ndim)
    if X.ndim < 2 or rank < 1 or sweeps < 1 or not X.values.any():
        raise ValueError("it takes a tensor of two or more modes that is not zero, a rank and a sweep")
    # A copy with each mode outermost, so that each thread fills its own rows of the result.
    copies = [X.to_format("csf:" + ",".join(map(str, np.roll(modes, -mode)))) for mode in modes]
    rng = np.random.default_rng(seed)
    factors = [rng.random((extent, rank)) for extent in X.shape]
    grams = [factor.T @ factor for factor in factors]

    for _ in track(range(sweeps), "fitting", transient=True):
        for mode in modes:
            product = mttkrp(copies[mode], factors, mode)
            others = functools.reduce(np.multiply, grams[:mode] + grams[mode + 1 :])
            factors[mode] = product @ np.linalg.pinv(others, hermitian=True)
            grams[mode] = factors[mode].T @ factors[mode]

    # |X - model|^2, from sums that are already known, and without forming the model.
    norm = np.linalg.norm(X.values)
    error = norm**2 - 2 * np.sum(product * factors[-1]) + np.sum(others * grams[-1])
    return factors, 1 - np.sqrt(max(error, 0)) / norm


def random_low_rank(shape, rank, density, seed=0):
    """A sum of `rank` outer products of sparse vectors."""
    rng = np.random.default_rng(seed)
    A, B, C = (
        sparse.asarray(rng.random((n, rank)) * (rng.random((n, rank)) < density), "csr") for n in shape
    )
    return tilery.einsum("ir,jr,kr->ijk", A, B, C, format="csf")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="a tensor; by default a random one of rank 4")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--sweeps", type=int, default=25)
    options = parser.parse_args(arguments)
    try:
        X = (
            sparse.read(options.file, dtype="float64")
            if options.file
            else random_low_rank((300, 200, 100), 4, 0.1)
        )
        _, fit = cp_decomposition(X, options.rank, options.sweeps)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"rank {options.rank} fits {X} to {fit:.4f}")


if __name__ == "__main__":
    main()
