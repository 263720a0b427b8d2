"""The first promise of docs/compatibility.md: a program keeps working in every later release."""

import re

import pytest

import tilery
import tilery.language as T
from support import surface

LISTED = surface.from_text(surface.LISTING.read_text())


@pytest.fixture(scope="module")
def now():
    return surface.current()


def test_nothing_that_was_released_is_gone_or_changed(now):
    assert surface.broken(LISTED, now) == []


def test_nothing_becomes_public_by_accident(now):
    new = [path + rest for path, rest in now.items() if LISTED.get(path) != rest]
    assert new == [], (
        "If these are to be public for good, list them: cd tests && python -m support.surface. "
        "If not, hide them, or name them in INTERNAL of tests/support/surface.py."
    )


def test_the_manual_has_every_name_of_tilery_and_of_the_language():
    pages = [page.read_text(encoding="utf-8") for page in surface.LISTING.parents[2].glob("docs/*.md")]
    code = " ".join(span for page in pages for span in re.findall(r"```.*?```|`[^`]*`", page, re.DOTALL))
    assert sorted({*tilery.__all__, *T.__all__} - set(re.findall(r"\w+", code))) == []


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", True),
        ("(a, /, *, b)", "(renamed, /, b=1)", True),
        ("(a, b=1)", "(a, c=2, b=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a)", "(renamed)", False),
        ("(a)", "(a, /)", False),
        ("(a)", "(a, *, b)", False),
        ("(*rest)", "(a=1, *rest)", False),
        ("(**more)", "()", False),
        ("()", "", False),
    ],
)
def test_what_counts_as_a_break(old, new, is_kept):
    assert (surface.broken({"f": old}, {"f": new}) == []) == is_kept
    assert surface.broken({"f": old}, {}) == [f"f{old} is gone"]
