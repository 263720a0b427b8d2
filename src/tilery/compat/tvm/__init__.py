"""`tilery.tvm`: the names that TileLang files, and tests written for TVM's TIRx, take from TVM."""

from tilery.dtypes import DType as DataType
from tilery.kernel import IRModule

from . import ir, script, target, testing, tirx
from .driver import compile

__all__ = ["DataType", "IRModule", "compile", "ir", "script", "target", "testing", "tirx"]
