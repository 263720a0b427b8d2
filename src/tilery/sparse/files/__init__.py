"""Tensors in files: Matrix Market, FROSTT, `.npz` and `.npy`, each also gzipped."""

from tilery.sparse.files.dispatch import check_destination, read, write

__all__ = ["check_destination", "read", "write"]
