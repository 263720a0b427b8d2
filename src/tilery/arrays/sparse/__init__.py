"""Sparse storage: the tensor that kernels trust, and the ways into it from any library."""

from tilery.arrays.sparse.operands import as_storage, format_of, is_sparse
from tilery.arrays.sparse.tensor import Tensor, trusted

Storage = Tensor

__all__ = ["Storage", "Tensor", "as_storage", "format_of", "is_sparse", "trusted"]
