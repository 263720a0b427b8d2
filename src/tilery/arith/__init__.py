"""Index arithmetic: linear forms, bounds, simplification and disjointness."""

from tilery.arith.analyzer import Analyzer, simplify
from tilery.arith.linear import Linear
from tilery.arith.ownership import is_owned_by

__all__ = ["Analyzer", "Linear", "is_owned_by", "simplify"]
