"""What a person who debugs a kernel needs of its C: printed lines, and somewhere to stop on each line."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilery.backends.cfamily.text import string_literal
from tilery.ir import Allocate, Bind, BufferStore, Expr, Launch, Node, PrimFunc, Print, Scope, build
from tilery.ir.traversal import rewrite
from tilery.passes.simplify import is_index_arithmetic

PRINT_SUPPORT = """\
#include <stdio.h>

/* The fewest digits, from six, that read back as `value`. */
static const char *tl_float_text(char *text, double value, int is_single) {
    if (value != value) return "nan";
    int length = 0;
    for (int digits = 6; digits <= 17; digits++) {
        double again = 0;
        length = snprintf(text, 30, "%.*g", digits, value);
        sscanf(text, "%lf", &again);
        if ((is_single ? (float)again : again) == value) break;
    }
    for (int i = 0; i < length; i++)
        if (text[i] != '-' && (text[i] < '0' || text[i] > '9')) return text;
    snprintf(text + length, 3, ".0");
    return text;
}

"""

BREAKABLE = "TL_BREAKABLE;"
BREAKABLE_SUPPORT = """\
/* An instruction that no optimiser moves or removes, at which memory is as the program says. */
#define TL_BREAKABLE __asm__ volatile("nop" ::: "memory")

"""


def print_statement(node: Print, text_of: Callable[[Expr], str]) -> str:
    """One `printf`, which holds the stream's lock, so that no two lines mix."""
    texts = [text.replace("%", "%%") for text in node.texts]
    template, arguments = texts[0], []
    for value, text in zip(node.values, texts[1:], strict=True):
        code, dtype = text_of(value), value.dtype
        if dtype.is_float:
            field, argument = "%s", f"tl_float_text((char[32]){{0}}, {code}, {int(dtype.bits == 32)})"
        elif dtype.kind == "bool":
            field, argument = "%s", f'({code}) ? "True" : "False"'
        elif dtype.kind == "uint":
            field, argument = "%llu", f"(unsigned long long)({code})"
        else:
            field, argument = "%lld", f"(long long)({code})"
        template += field + text
        arguments.append(argument)
    return f"printf({', '.join([string_literal(template + chr(10)), *arguments])}); fflush(stdout);"


def keep_names(func: PrimFunc) -> PrimFunc:
    """Copy into a variable each name that `simplify` will write out, so that its line and value remain.

    Before:  row = bx * 4
    After:   row = bx * 4; row_1 = T.alloc_var(init=row)
    """

    def keep(node: Node) -> Any:
        if not (isinstance(node, Bind) and node.span and is_index_arithmetic(node.value)):
            return node
        kept = build.buffer(node.var.name, (), node.var.dtype, Scope.VAR)
        return node, Allocate(kept, span=node.span), BufferStore(kept, (), node.var, span=node.span)

    return rewrite(func, lambda node: rewrite(node, keep) if isinstance(node, Launch) else node)
