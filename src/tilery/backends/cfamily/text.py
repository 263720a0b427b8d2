"""A user's words in generated source, where they must stay words."""

from __future__ import annotations

import re
import unicodedata
from collections import ChainMap
from collections.abc import Iterable

_KEYWORDS = """
    alignas alignof asm assert auto bool break case char const constexpr continue default defined do double
    else enum errno extern false float for goto i386 if inline int linux long main nullptr offsetof register
    restrict return short signed sizeof static static_assert stderr stdin stdout struct switch thread_local
    true typedef typeof typeof_unqual union unix unsigned void volatile while
    BUFSIZ EOF FILE INFINITY NAN NULL printf fflush
    FILENAME_MAX FOPEN_MAX L_ctermid L_tmpnam P_tmpdir SEEK_CUR SEEK_END SEEK_SET TMP_MAX va_list
"""
# What <stdio.h> declares, which a kernel that prints cannot be called.
_STREAM_FUNCTIONS = """
    clearerr ctermid fclose fdopen feof ferror fgetc fgetpos fgets fileno flockfile fmemopen fopen fputc fputs
    fread freopen fseek fseeko fsetpos ftell ftello ftrylockfile funlockfile fwrite getchar getdelim getw
    open_memstream pclose perror popen putw renameat setbuf setbuffer setlinebuf setvbuf tempnam tmpfile
    tmpnam tmpnam_r ungetc
"""
_RESERVED = frozenset(f"{_KEYWORDS} {_STREAM_FUNCTIONS}".split())
# Our own helpers and vector types, and the types and macros of the standard headers.
_RESERVED_SHAPES = re.compile(
    r"(tl_|TL_|_).*|.*_t|(bool|u?int\d+|b?float\d+)x\d+"
    r"|(U?INT|SIZE|PTRDIFF|SIG_ATOMIC|WCHAR|WINT)\w*_(MAX|MIN|WIDTH|C)"
    r"|v?(f|s|sn|d)?(printf|scanf)|[a-z]+_unlocked"
)


def identifier(name: str) -> str:
    """`name`, changed as little as it takes to be a free identifier in ASCII."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    plain = re.sub(r"\W", "_", plain) or "v"
    if plain[0].isdigit() or _RESERVED_SHAPES.fullmatch(plain):
        return f"v{plain}_"
    return f"{plain}_" if plain in _RESERVED else plain


def string_literal(text: str) -> str:
    def escape(byte: int) -> str:
        character = chr(byte)
        if character in '"\\?':  # "?" could start a trigraph
            return f"\\{character}"
        return character if 32 <= byte < 127 else f"\\{byte:03o}"

    return '"' + "".join(map(escape, text.encode(errors="backslashreplace"))) + '"'


def comment(text: str) -> str:
    """A comment of one line that nothing in `text` can end."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return f"/* {printable.replace('*/', '* /').replace('/*', '/ *')} */"


def without_comments(source: str) -> str:
    """The code alone, on the same lines: with no comments, and with empty strings."""

    def blank(found: re.Match[str]) -> str:
        return ('""' if found[0].startswith('"') else " ") + "\n" * found[0].count("\n")

    return re.sub(
        r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", blank, source, flags=re.DOTALL
    )


def prints(source: str) -> bool:
    """Whether C source calls a function that writes to a stream."""
    return any(word in source for word in ("printf", "puts", "putc", "fwrite")) and bool(
        re.search(r"\b(v?f?printf|f?puts|f?putc|putchar|fwrite)\s*\(", without_comments(source))
    )


class Names:
    """Distinct identifiers. One that is taken inside `enter` and `leave` is free again afterwards."""

    def __init__(self, reserved: Iterable[str] = (), reserved_pattern: str = "") -> None:
        self._pattern = re.compile(reserved_pattern)
        self._taken = set(reserved)
        self._scopes: list[list[str]] = [[]]
        self._numbers: ChainMap[str, int] = ChainMap()  # for each base, the suffixes up to this are taken

    def take(self, wanted: str) -> str:
        base = identifier(wanted)
        name = base = f"v{base}_" if self._pattern.fullmatch(base) else base
        number = self._numbers.get(base, 0)
        while name in self._taken:
            number += 1
            name = f"{base.rstrip('_')}_{number}"
        self._numbers[base] = number
        self._taken.add(name)
        self._scopes[-1].append(name)
        return name

    def reserve(self, name: str) -> None:
        self._taken.add(name)

    def enter(self) -> None:
        self._scopes.append([])
        self._numbers = self._numbers.new_child()

    def leave(self) -> None:
        self._taken.difference_update(self._scopes.pop())
        self._numbers = self._numbers.parents
