"""`Format`, and its spellings."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from tilery.errors import FormatError

_SPELLINGS = (
    'use "dense", "csr", "csc", "dcsr", "dcsc", "coo", "csf", "bsr:4x4", or one of the letters d, s, u, c '
    'and q for each mode, with an optional mode order as in "sss:2,0,1"'
)
_MATRICES = {"csr": ("ds", (0, 1)), "csc": ("ds", (1, 0)), "dcsr": ("ss", (0, 1)), "dcsc": ("ss", (1, 0))}
_NUMBER = r"\s*[0-9]{1,9}\s*"


@dataclass(frozen=True, slots=True, eq=False)
class Format:
    """It equals each of its spellings, and hashes as `str(format)` does."""

    levels: str
    order: tuple[int, ...]
    block: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if unknown := set(self.levels) - set("dsucq"):
            raise FormatError(f"{min(unknown)!r} in {self.levels!r} is not a kind of level", hint=_SPELLINGS)
        if re.search("(^|[dsq])[cq]", self.levels):
            raise FormatError(
                f"in the format {self.levels!r}, a singleton level (c or q) does not follow u or c",
                hint='a singleton has one entry per parent, so its parent must allow repeats, as in "uq"',
            )
        if sorted(self.order) != list(range(self.rank)):
            raise FormatError(
                f"the mode order {self.order} is not a permutation of the modes of {self.levels!r}",
                hint="name each mode once, counting from 0",
            )
        if self.block is not None and ((self.levels, self.order) != _MATRICES["csr"] or min(self.block) < 1):
            raise FormatError(f"a block of {self.block} is not valid", hint='write one such as "bsr:4x4"')

    @staticmethod
    def parse(spec: FormatLike, rank: int | None = None) -> Format:
        """The format that `spec` names. Only "dense", "coo" and "csf" need the tensor's `rank`."""
        if not isinstance(spec, str | Format):
            raise FormatError(f"a format must be a string, but is {spec!r}", hint=_SPELLINGS)
        found = spec if isinstance(spec, Format) else _parse(spec, rank)
        if rank not in (None, found.rank):
            raise FormatError(f"the format {str(spec)!r} has {found.rank} modes, but the tensor has {rank}")
        return found

    @property
    def rank(self) -> int:
        return len(self.levels)

    @property
    def is_dense(self) -> bool:
        return not self.levels.strip("d")

    def has_pos(self, level: int) -> bool:
        return self.levels[level] in "su"

    def has_crd(self, level: int) -> bool:
        return self.levels[level] != "d"

    def repeats(self, level: int) -> bool:
        """Whether neighbouring positions of one parent may have one coordinate."""
        return self.levels[level + 1 : level + 2] in ("c", "q")

    def __str__(self) -> str:
        if self.block:
            return f"bsr:{self.block[0]}x{self.block[1]}"
        for name, fields in _MATRICES.items():
            if fields == (self.levels, self.order):
                return name
        if self.order != tuple(range(self.rank)):
            return f"{self.levels}:{','.join(map(str, self.order))}"
        families = _families(self.rank) if self.rank != 1 else {"dense": "d", "coo": "u"}
        return next((name for name, levels in families.items() if levels == self.levels), self.levels)

    def __repr__(self) -> str:
        return repr(str(self))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            try:
                other = _parse(other, self.rank)
            except FormatError:
                return False
        if not isinstance(other, Format):
            return NotImplemented
        return self.levels == other.levels and self.order == other.order and self.block == other.block

    def __hash__(self) -> int:
        return _hash(self.levels, self.order, self.block)


FormatLike = Format | str


@lru_cache(maxsize=1024)
def _hash(levels: str, order: tuple[int, ...], block: tuple[int, int] | None) -> int:
    return hash(str(Format(levels, order, block)))


def _families(rank: int) -> dict[str, str]:
    coo = "u" + "c" * (rank - 2) + "q" if rank > 1 else "u" * rank
    return {"dense": "d" * rank, "coo": coo, "csf": "s" * rank}


@lru_cache(maxsize=1024)
def _parse(spec: str, rank: int | None) -> Format:
    name, colon, rest = spec.strip().lower().partition(":")
    if name in _MATRICES and not colon:
        return _shared(*_MATRICES[name])
    if name == "bsr" and re.fullmatch(f"{_NUMBER}x{_NUMBER}", rest):
        rows, columns = map(int, rest.split("x"))
        return _shared(*_MATRICES["csr"], (rows, columns))
    if name in _families(0):
        if rank is None and not colon:
            raise FormatError(f"the format {spec!r} needs the rank of a tensor")
        name = _families(rest.count(",") + 1 if rank is None else rank)[name]
    if not re.fullmatch("[dsucq]*", name) or (colon and not re.fullmatch(f"{_NUMBER}(,{_NUMBER})*", rest)):
        raise FormatError(f"{spec!r} is not a format", hint=_SPELLINGS)
    return _shared(name, tuple(map(int, rest.split(",")) if colon else range(len(name))))


# One object for all spellings, so that a kernel call can usually compare formats by identity.
_shared = lru_cache(maxsize=1024)(Format)
