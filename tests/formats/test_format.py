import pickle

import pytest

import tilery
from tilery.formats import Format


@pytest.mark.parametrize(
    "spec, rank, levels, order, name",
    [
        ("csr", 2, "ds", (0, 1), "csr"),
        (" CSC ", 2, "ds", (1, 0), "csc"),
        ("ds:0,1", 2, "ds", (0, 1), "csr"),
        ("csf", 2, "ss", (0, 1), "dcsr"),
        ("csf", 3, "sss", (0, 1, 2), "csf"),
        ("coo", 4, "uccq", (0, 1, 2, 3), "coo"),
        ("coo:1,0", 2, "uq", (1, 0), "uq:1,0"),
        ("dense", 0, "", (), "dense"),
        ("sss:2, 0, 1", 3, "sss", (2, 0, 1), "sss:2,0,1"),
        ("bsr:2x3", 2, "ds", (0, 1), "bsr:2x3"),
    ],
)
def test_a_format_equals_its_spellings(spec, rank, levels, order, name):
    format = Format.parse(spec, rank)
    assert (format.levels, format.order, str(format)) == (levels, order, name)
    assert format == spec and format == name and hash(format) == hash(name)
    assert pickle.loads(pickle.dumps(format)) == format


def test_different_layouts_differ():
    formats = [Format.parse(spec, 2) for spec in ("csr", "csc", "dcsr", "coo", "bsr:1x1", "bsr:2x2", "dense")]
    assert [a == b for a in formats for b in formats].count(True) == len(formats)
    assert formats[0] != "nonsense"


@pytest.mark.parametrize(
    "spec, rank, cause",
    [
        ("dq", 2, "singleton"),
        ("sc", 2, "singleton"),
        ("q", 1, "singleton"),
        ("uqq", 3, "singleton"),
        ("dx", 2, "not a format"),
        ("csr", 3, "has 2 modes"),
        ("ds:0,0", 2, "permutation"),
        ("ds:0", 2, "permutation"),
        ("bsr", 2, "not a format"),
        ("bsr:0x4", 2, "block"),
        (7, 1, "string"),
    ],
)
def test_a_bad_format_is_refused(spec, rank, cause):
    with pytest.raises(tilery.FormatError, match=cause):
        Format.parse(spec, rank)
