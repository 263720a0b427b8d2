"""`tilery.tvm.ir`: types, and structural equality."""

from tilery.ir import PointerType, PrimType, assert_structural_equal, structural_equal
from tilery.kernel import IRModule

__all__ = ["IRModule", "PointerType", "PrimType", "assert_structural_equal", "structural_equal"]
