"""`tilery.tvm`: the few names that TileLang files take from TVM."""

from tilery.dtypes import DType as DataType

from . import tirx

__all__ = ["DataType", "tirx"]
