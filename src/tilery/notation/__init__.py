"""Index notation: from one line of text to a `PrimFunc`."""

from tilery.notation.functions import FUNCTIONS
from tilery.notation.parser import parse
from tilery.notation.syntax import Access, Assignment, Binary, Expression, Function, Negate, Number

__all__ = [
    "FUNCTIONS",
    "Access",
    "Assignment",
    "Binary",
    "Expression",
    "Function",
    "Negate",
    "Number",
    "parse",
]
