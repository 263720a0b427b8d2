"""A row of the instruction table as a helper function around inline PTX."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping
from string import Template

from tilery.ir.ptx import Instruction, Operand

# The C type and the constraint of each kind of register.
_REGISTERS = {
    "b16": ("unsigned short", "h"),
    "b32": ("unsigned", "r"),
    "b64": ("unsigned long", "l"),
    "f32": ("float", "f"),
    "f64": ("double", "d"),
    "pred": ("unsigned", "r"),
}
_ADDRESSES = {
    "shared": '"r"((unsigned)__cvta_generic_to_shared({}))',
    "global": '"l"(__cvta_generic_to_global({}))',
    "generic": '"l"({})',
}
_WIDTH = 110


def is_address(operand: Operand) -> bool:
    return operand.kind in _ADDRESSES


def register_type(operand: Operand) -> str:
    return _REGISTERS[operand.kind][0]


def pasted(operand: Operand, value: int) -> str:
    """What a constant stands for in the PTX."""
    return str(value) if operand.kind == "const" else operand.kind.split("|")[value]


def helper_name(op: str, words: Mapping[str, str]) -> str:
    parts = (re.sub(r"\W+", "_", word.replace("-", "m")).strip("_") for word in words.values())
    return "_".join(filter(None, (f"tl_{op}", *parts)))


def helper_text(name: str, row: Instruction, words: Mapping[str, str]) -> str:
    """`words` holds the text of each constant operand."""
    operands = [operand for operand in row.operands if not operand.is_constant]
    result = [Operand("result", row.result)] * bool(row.result)
    written = result + [operand for operand in operands if operand.access.endswith("out")]
    read = [operand for operand in operands if operand not in written]

    places, before, after = dict(words), [], []
    outputs: list[str] = []
    inputs: list[str] = []
    for operand in written + read:
        first = len(outputs) + len(inputs)
        constraints = _constraints(operand, operand in written, words)
        (outputs if operand in written else inputs).extend(constraints)
        numbers = ", ".join(f"%{first + n}" for n in range(len(constraints)))
        places[operand.name] = f"{{{numbers}}}" if operand.access else numbers
        if operand.kind == "pred":
            places[operand.name] = predicate = f"p_{operand.name}"
            before.append(f".reg .pred {predicate};")
            if operand in written:
                after.append(f"selp.u32 {numbers}, 1, 0, {predicate};")
            else:
                before.append(f"setp.ne.u32 {predicate}, {numbers}, 0;")
    lines = [*before, *Template(row.ptx.replace("%", "%%")).substitute(places).splitlines(), *after]

    clobbers = ['"memory"'] * (row.has_effect and row.orders_memory)
    parts = [_literal(lines), *(f": {', '.join(part)}".rstrip() for part in (outputs, inputs, clobbers))]
    body = [_statement("asm volatile(" if row.has_effect else "asm(", parts)]
    returned = _REGISTERS[row.result][0] if result else "void"
    if result:
        body = [f"    {returned} result;", *body, "    return result;"]
    header = f"static inline {returned} {name}({', '.join(map(_parameter, operands))}) {{"
    return "\n".join([header, *body, "}"])


def _parameter(operand: Operand) -> str:
    if is_address(operand):
        return f"const void* {operand.name}"
    if operand.access:
        return f"{'const ' * (operand.access == 'in')}{register_type(operand)}* {operand.name}"
    return f"{register_type(operand)} {operand.name}"


def _constraints(operand: Operand, is_written: bool, words: Mapping[str, str]) -> list[str]:
    if is_address(operand):
        return [_ADDRESSES[operand.kind].format(operand.name)]
    letters = ("+" if operand.access == "inout" else "=" * is_written) + _REGISTERS[operand.kind][1]
    if not operand.access:
        return [f'"{letters}"({operand.name})']
    count, _, divisor = operand.count.partition("/")
    return [
        f'"{letters}"({operand.name}[{n}])' for n in range(int(words.get(count, count)) // int(divisor or 1))
    ]


def _literal(lines: list[str]) -> str:
    """Braces keep the labels and registers of several lines to themselves."""
    if len(lines) <= 1:
        return f'"{"".join(lines)}"'
    return "\n        ".join(f'"{line}\\n"' for line in ("{", *lines)) + '\n        "}"'


def _statement(opening: str, parts: list[str]) -> str:
    # With no colon, "%%" would stay as it is.
    while len(parts) > 2 and parts[-1] == ":":
        parts = parts[:-1]
    text = f"    {opening}{' '.join(parts)});"
    if len(text) <= _WIDTH:
        return text
    wrapped = (
        textwrap.fill(part, _WIDTH, initial_indent=" " * 8, subsequent_indent=" " * 10) for part in parts[1:]
    )
    return "\n".join([f"    {opening}{parts[0]}", *wrapped]) + ");"
