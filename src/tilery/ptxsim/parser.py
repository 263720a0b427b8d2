"""PTX text to kernels. It knows the grammar; the meaning of each instruction is its decoder's.

Calls are inlined here, so that nothing later knows about functions.
"""

from __future__ import annotations

import contextlib
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

from tilery.errors import Span, remember_lines
from tilery.ptxsim.faults import SimulationError, unsupported
from tilery.ptxsim.scalars import TYPES, Type

_TOKEN = re.compile(
    r'[%$a-zA-Z_](?:[$\w.]+|::)*|//[^\n]*|/\*.*?\*/|\n|"(?:[^"\\\n]|\\[^\n])*"'
    r"|\d+\.\d*[eE][-+]\d+|\.(?:\w+|::)+|\w[\w.]*|[^\s\0]",
    re.DOTALL,
)
_INTEGER = re.compile(r"-?(0[xX][\da-fA-F]+|0[bB][01]+|(0[0-7]*)|[1-9]\d*)U?")
_SPACES = (".global", ".shared", ".const", ".local", ".param")
_LAUNCH_DIRECTIVES = (
    ".reqntid", ".maxntid", ".minnctapersm", ".maxnreg",
    ".reqnctapercluster", ".maxclusterrank", ".explicitcluster",
)  # fmt: skip
_Item = TypeVar("_Item")
_Tokens: TypeAlias = list[tuple[str, int]]
# No label in the text can have this name.
_RETURN = "<return>"


class Address(NamedTuple):
    base: str
    offset: int
    coordinates: tuple[str, ...] = ()
    """Of a box in the tensor whose map is at the address."""


Operand: TypeAlias = str | Address | list[str]


@dataclass(frozen=True, eq=False)
class Register:
    type: Type


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str
    type: Type
    size_bytes: int
    """Zero for dynamic shared memory."""
    initial: list[str]


class Scope(ChainMap[str, Register | Variable | int | tuple[str, ...]]):
    """What each name stands for. A label stands for the index of its statement, or for a list of labels."""

    def find(self, name: str) -> Register | Variable | int | tuple[str, ...] | None:
        """As `get`, which searches twice and raises at each miss."""
        for names in self.maps:
            if name in names:
                return names[name]
        return None


@dataclass
class Statement:
    spelling: str
    operands: list[Operand]
    guard: str | None
    scope: Scope
    span: Span


@dataclass
class Entry:
    name: str
    parameters: list[Variable] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    required_block: tuple[int, ...] | None = None
    largest_block: tuple[int, ...] | None = None
    uses_dynamic_shared: bool = False
    required_cluster: tuple[int, ...] | None = None
    largest_cluster: int | None = None
    needs_cluster: bool = False
    architecture: str = ""


def parse(ptx: str, file: str = "<ptx>") -> dict[str, Entry]:
    """The kernels by name. A statement's span is what `.loc` says, or else its own line of `file`."""
    remember_lines(file, ptx)
    return _Parser(ptx, file).module()


def integer(text: str) -> int | None:
    match = _INTEGER.fullmatch(text)
    return int(text.removesuffix("U"), 8 if match[2] else 0) if match else None


def _unquoted(token: str) -> str:
    """A compiler writes each byte of a name that is not ASCII in octal."""

    def byte(escape: re.Match[bytes]) -> bytes:
        return escape[2] or bytes([int(escape[1], 8)])

    data = token[1:-1].encode(errors="replace")
    return re.sub(rb'\\(?:([0-3][0-7][0-7])|(["\\]))', byte, data).decode(errors="replace")


def _tokens(ptx: str) -> Iterator[tuple[str, int]]:
    line = 1
    for token in _TOKEN.findall(ptx):
        if token.startswith(("\n", "//", "/*")):
            line += token.count("\n")
        else:
            yield token, line
    yield "", line


class _Parser:
    def __init__(self, ptx: str, file: str) -> None:
        self.file = file
        self.tokens = _tokens(ptx)
        self.token, self.line = next(self.tokens)
        self.architecture = ""
        self.files: dict[int, str] = {}
        self.globals = Scope()
        self.functions: dict[str, _Tokens] = {}
        self.callers: list[str] = []
        self.location: tuple[int, int] | None = None
        self.call_sites: dict[tuple[int, ...], tuple[int, int]] = {}
        self.located: list[tuple[Statement, tuple[int, int]]] = []

    def error(self, wanted: str) -> SimulationError:
        found = repr(self.token) if self.token else "the end of the text"
        return unsupported(
            f"cannot read this PTX: expected {wanted}, found {found}", Span(self.file, self.line)
        )

    def advance(self) -> str:
        token = self.token
        if not token:
            raise self.error("more")
        self.token, self.line = next(self.tokens)
        return token

    def accept(self, *choices: str) -> str | None:
        return self.advance() if self.token in choices else None

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(repr(token))

    def word(self) -> str:
        sign = self.accept("-", "!") or ""
        if not re.match(r"[%$\w]", self.token):
            raise self.error("a name or a number")
        return sign + self.advance()

    def number(self) -> int:
        sign = -1 if self.accept("-") else 1
        if (value := integer(self.token)) is None:
            raise self.error("an integer")
        self.advance()
        return sign * value

    def several(self, item: Callable[[], _Item], closer: str | None = None) -> list[_Item]:
        if closer and self.accept(closer):
            return []
        items = [item()]
        while self.accept(","):
            items.append(item())
        if closer:
            self.expect(closer)
        return items

    def skip_line(self) -> None:
        line = self.line
        while self.token and self.line == line:
            self.advance()

    def skip_definition(self) -> _Tokens:
        depth, tokens = 0, []
        while True:
            tokens.append((self.token, self.line))
            token = self.advance()
            depth += (token == "{") - (token == "}")
            if depth == 0 and token in (";", "}"):
                return tokens

    @contextlib.contextmanager
    def replay(self, tokens: _Tokens) -> Iterator[None]:
        saved = self.tokens, self.token, self.line, self.location
        self.tokens = iter([*tokens, ("", tokens[-1][1])])
        self.token, self.line = next(self.tokens)
        yield
        self.tokens, self.token, self.line, self.location = saved

    def module(self) -> dict[str, Entry]:
        kernels = []
        while self.token:
            if self.accept(".version"):
                self.word()
            elif self.accept(".target"):
                self.architecture = self.several(self.word)[0]
            elif self.accept(".address_size"):
                self.expect("64")
            elif self.accept(".file"):
                index = self.number()
                self.files[index] = _unquoted(self.token)
                self.skip_line()
            elif self.accept(".section", ".pragma"):
                self.skip_definition()
            elif self.accept(".entry"):
                kernels.append(self.skip_definition())
            elif self.accept(".func"):
                with self.replay(tokens := self.skip_definition()):
                    if tokens[-1][0] == "}":
                        self.parameters(Scope())
                        self.functions[self.word()] = tokens
            elif self.token in _SPACES:
                self.variable(self.globals)
                self.expect(";")
            elif not self.accept(".visible", ".extern", ".weak", ".common"):
                raise self.error("a directive")
        entries = {}
        for tokens in kernels:
            with self.replay(tokens):
                entry = self.entry(self.globals.new_child())
                entries[entry.name] = entry
        for statement, (index, line) in self.located:
            if index in self.files:
                statement.span = Span(self.files[index], line)
        return entries

    def type(self) -> Type:
        if self.token[1:] not in TYPES:
            raise self.error("a scalar type")
        return TYPES[self.advance()[1:]]

    def attributes(self) -> None:
        while attribute := self.accept(".align", ".ptr", ".global"):
            if attribute == ".align":
                self.number()

    def variable(self, scope: Scope, is_in_body: bool = False) -> Variable:
        if self.token not in _SPACES:
            raise self.error("a state space")
        space = self.advance()[1:]
        if is_in_body and space == "param":
            space = "local"  # Each thread has its own arguments for a call.
        self.attributes()
        type = self.type()
        self.attributes()
        name, count, initial = self.word(), 1, []
        while self.accept("["):
            count *= 0 if self.token == "]" else max(self.number(), 0)
            self.expect("]")
        if self.accept("="):
            initial = self.several(self.word, "}") if self.accept("{") else [self.word()]
        variable = Variable(name, space, type, max(count, len(initial)) * type.bits // 8, initial)
        scope[name] = variable
        return variable

    def parameters(self, scope: Scope) -> list[Variable]:
        return self.several(lambda: self.variable(scope), ")") if self.accept("(") else []

    def entry(self, scope: Scope) -> Entry:
        entry = Entry(self.word(), self.parameters(scope), architecture=self.architecture)
        while directive := self.accept(*_LAUNCH_DIRECTIVES):
            sizes = () if directive == ".explicitcluster" else tuple(self.several(self.number))
            if directive == ".reqntid":
                entry.required_block = sizes
            elif directive == ".maxntid":
                entry.largest_block = sizes
            elif directive == ".reqnctapercluster":
                entry.required_cluster = sizes
            elif directive == ".maxclusterrank":
                entry.largest_cluster = sizes[0]
            elif directive == ".explicitcluster":
                entry.needs_cluster = True
        self.expect("{")
        self.body(entry.statements, scope)
        entry.uses_dynamic_shared = any(isinstance(v, Variable) and not v.size_bytes for v in scope.values())
        return entry

    def body(self, statements: list[Statement], scope: Scope) -> None:
        while not self.accept("}"):
            if self.accept("{"):
                self.body(statements, scope.new_child())
            elif self.accept(".reg"):
                self.registers(scope)
            elif self.accept(".loc"):
                self.source_location()
            elif self.accept(".pragma"):
                self.skip_definition()
            elif self.token in _SPACES:
                self.variable(scope, is_in_body=True)
                self.expect(";")
            else:
                self.statement(statements, scope)

    def registers(self, scope: Scope) -> None:
        type = self.type()

        def declare() -> None:
            names = [self.word()]
            if self.accept("<"):
                names = [f"{names[0]}{i}" for i in range(self.number())]
                self.expect(">")
            scope.update({name: Register(type) for name in names})

        self.several(declare, ";")

    def source_location(self) -> None:
        """Code inlined from another file, such as a library's, is put down to the line that called it."""
        place = (self.number(), self.number(), self.number())
        location = place[:2]
        while self.accept(","):
            if self.accept("inlined_at"):
                caller = (self.number(), self.number(), self.number())
                site = self.call_sites.get(caller, caller[:2])
                location = location if site[0] == location[0] else site
            else:
                self.expect("function_name")
                self.address()
        self.call_sites[place] = location
        if location[1]:
            self.location = location

    def statement(self, statements: list[Statement], scope: Scope) -> None:
        span = Span(self.file, self.line)
        guard = self.word() if self.accept("@") else None
        spelling = self.word()
        if guard is None and self.accept(":"):
            if self.accept(".branchtargets"):
                scope[spelling] = tuple(self.several(self.word, ";"))
            else:
                scope[spelling] = len(statements)
            return
        while self.token.startswith("."):
            spelling += self.advance()
        statement = Statement(spelling, self.several(self.operand, ";"), guard, scope, span)
        if self.location:
            self.located.append((statement, self.location))
        if spelling in ("ret", "ret.uni") and self.callers:
            statement.spelling, statement.operands = "bra", [_RETURN]
        if not (spelling in ("call", "call.uni") and guard is None and self.inline(statement, statements)):
            statements.append(statement)

    def inline(self, call: Statement, statements: list[Statement]) -> bool:
        name = next((operand for operand in call.operands if isinstance(operand, str)), "")
        if name not in self.functions or name in self.callers:
            return False
        actuals = [actual for operand in call.operands if isinstance(operand, list) for actual in operand]
        scope = self.globals.new_child()
        with self.replay(self.functions[name]):
            formals = self.parameters(scope)
            self.word()
            formals += self.parameters(scope)
            if len(formals) != len(actuals) or not all(actual in call.scope for actual in actuals):
                raise unsupported(f"this call does not match the parameters of {name}", call.span)
            scope.update({formal.name: call.scope[a] for formal, a in zip(formals, actuals, strict=True)})
            self.accept(".noreturn")
            self.expect("{")
            self.callers.append(name)
            self.body(statements, scope)
            self.callers.pop()
        scope[_RETURN] = len(statements)
        return True

    def operand(self) -> Operand:
        if opener := self.accept("{", "("):
            return self.several(self.word, "}" if opener == "{" else ")")
        if self.accept("["):
            address = self.address()
            if self.accept(","):
                self.expect("{")
                address = address._replace(coordinates=tuple(self.several(self.word, "}")))
            self.expect("]")
            return address
        base, offset, _ = self.address()
        if offset:
            return Address(base, offset)
        return [base, self.word()] if self.accept("|") else base

    def address(self) -> Address:
        base, offset = self.word(), 0
        while self.accept("+") or self.token == "-":
            offset += self.number()
        return Address(base, offset)
