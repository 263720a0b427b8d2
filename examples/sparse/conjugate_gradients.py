"""Solve A x = b by conjugate gradients with a Jacobi preconditioner. A is symmetric and positive definite.

Try: python examples/sparse/conjugate_gradients.py [matrix.mtx]
"""

import argparse

import numpy as np
from rich.progress import Progress

import tilery
from tilery import sparse


def conjugate_gradients(A, b, tolerance=1e-8, max_steps=100_000):
    """Returns x, and the number of steps after which |b - A x| fell to `tolerance` times |b|."""
    multiply = tilery.compile("y(i) = A(i,j) * p(j)", formats={"A": A.format}, dtype="float64")
    diagonal = tilery.evaluate("d(i) = A(i,i)", A=A)
    if not (diagonal > 0).all():
        raise ValueError("the matrix is not positive definite")

    x, residual, product = np.zeros_like(b), b.copy(), np.empty_like(b)
    direction = residual / diagonal
    energy, start = residual @ direction, np.linalg.norm(b)
    with Progress(transient=True) as progress:
        task = progress.add_task("digits gained", total=-np.log10(tolerance))
        for step in range(max_steps):
            left = np.linalg.norm(residual)
            if left <= tolerance * start:
                return x, step
            progress.update(task, completed=np.log10(start / left))

            multiply(A=A, p=direction, out=product)
            curvature = direction @ product
            if not curvature > 0:
                raise ValueError("the matrix is not positive definite")
            x += energy / curvature * direction
            residual -= energy / curvature * product
            scaled = residual / diagonal
            energy, previous = residual @ scaled, energy
            direction = scaled + energy / previous * direction
    raise ValueError(f"no convergence in {max_steps} steps")


def poisson(side):
    """The five-point Laplacian of a square grid."""
    grid = np.arange(side * side).reshape(side, side)
    edges = np.hstack([[grid[:-1].ravel(), grid[1:].ravel()], [grid[:, :-1].ravel(), grid[:, 1:].ravel()]])
    coords = np.hstack([edges, edges[::-1], [grid.ravel(), grid.ravel()]])
    return sparse.from_coords(coords, np.where(coords[0] == coords[1], 4.0, -1.0), (grid.size,) * 2, "csr")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="a matrix; by default the Laplacian of a 100 x 100 grid")
    file = parser.parse_args(arguments).file
    try:
        A = sparse.read(file, "csr", dtype="float64") if file else poisson(100)
        b = tilery.evaluate("b(i) = A(i,j)", A=A)  # so that x should be all ones
        x, steps = conjugate_gradients(A, b)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"solved for {len(x)} unknowns in {steps} steps; the largest error is {abs(x - 1).max():.1e}")


if __name__ == "__main__":
    main()
