import gzip
import tracemalloc

import numpy as np
import pytest

from support.sparse_layouts import checked_entries
from tilery import FormatError, sparse
from tilery.sparse.files import numbers, text

GENERAL = "%%MatrixMarket matrix coordinate real general\n"
PLAIN = GENERAL + "% a comment\n2 3 3\n1 2 1.5\n2 1 -2e3\n2 3 0\n"
FROSTT = "# a comment\n1 2 1.5\n2 1 -2e3\n2 3 0\n"


@pytest.fixture
def read(tmp_path):
    def from_content(content, name="a.mtx", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return sparse.read(tmp_path / name, **options)

    return from_content


@pytest.fixture(params=["one block", "many blocks", "through SciPy"], autouse=True)
def _path_of_parsing(request, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 7)
    if request.param == "through SciPy":
        monkeypatch.setattr(numbers, "_BULK_CHARACTERS", 1)


AS_PEOPLE_SAVE = {
    "plain": lambda s: s,
    "crlf": lambda s: s.replace("\n", "\r\n"),
    "cr": lambda s: s.replace("\n", "\r"),
    "bom": lambda s: "\ufeff" + s,
    "utf-16": lambda s: s.encode("utf-16"),
    "latin-1": lambda s: s.replace("comment", "é").encode("latin-1"),
    "tabs": lambda s: s.replace(" ", "\t"),
    "spaces": lambda s: "\n " + s.replace(" ", "  ").replace("\n", " \n \n "),
    "no-break spaces": lambda s: s.replace(" ", "\xa0"),
    "upper case": str.upper,
    "no last newline": str.rstrip,
    "late comments": lambda s: s.replace("1.5\n", "1.5 % why\n% é\n") + "% end",
    "fortran": lambda s: s.replace("-2e3", "-2.0D+03").replace("1.5", "+15d-1"),
    "savetxt": lambda s: s.replace("1 2 1.5", "1.000e+00 2.0 1.5"),
    "gzip under a plain name": lambda s: gzip.compress(s.encode()),
}


@pytest.mark.parametrize("variant", AS_PEOPLE_SAVE)
@pytest.mark.parametrize("name, content", [("a.mtx", PLAIN), ("a.tns", FROSTT)], ids=["mtx", "tns"])
def test_files_as_people_save_them(read, variant, name, content):
    tensor = read(AS_PEOPLE_SAVE[variant](content), name)
    assert (tensor.shape, tensor.format, tensor.dtype) == ((2, 3), "csr", np.float64)
    assert checked_entries(tensor) == {(0, 1): 1.5, (1, 0): -2000, (1, 2): 0}


@pytest.mark.parametrize(
    "content, expected",
    [
        ("matrix array real skew-symmetric\n2 2\n3", [[0.0, -3], [3, 0]]),
        ("matrix array integer symmetric\n3 3\n1\n2\n3\n4\n5\n6", [[1, 2, 3], [2, 4, 5], [3, 5, 6]]),
        ("matrix array complex hermitian\n2 2\n1 0\n2 3\n4 0", [[1, 2 - 3j], [2 + 3j, 4]]),
        ("matrix array integer general\n2 2\n1\n2\n3\n4", [[1, 3], [2, 4]]),
        ("matrix array real general\n0 2", np.zeros((0, 2))),
        ("matrix coordinate pattern symmetric\n2 2 2\n1 1\n2 1", [[1.0, 1], [1, 0]]),
        ("matrix coordinate integer skew-symmetric\n2 2 1\n2 1 5", [[0, -5], [5, 0]]),
        ("matrix coordinate complex hermitian\n2 2 1\n2 1 1 2", [[0, 1 - 2j], [1 + 2j, 0]]),
        ("matrix coordinate integer general\n1 1 1\n1 1 9007199254740993.0", [[2**53 + 1]]),
        ("matrix coordinate real general\n1 2 3\n1 2 1\n1 1 -Inf\n1 2 2", [[-np.inf, 3]]),
        ("vector coordinate integer general\n3 2\n3 7\n1 5", [5, 0, 7]),
        ("vector array real general\n2\n1\nNaN", [1, np.nan]),
    ],
)
def test_fields_and_symmetries(read, content, expected):
    np.testing.assert_array_equal(
        read(f"%%MatrixMarket {content}").to_dense(), np.array(expected), strict=True
    )


@pytest.mark.parametrize(
    "content, line, cause",
    [
        ("1 1 1\n", 1, "banner is missing"),
        ("%%MatrixMarket matrix coordinate real\n", 1, "before its symmetry"),
        ("%%MatrixMarket matrix coordinate fancy general\n", 1, "unknown field 'fancy'"),
        ("%%MatrixMarket matrix array pattern general\n1 1\n", 1, "pattern"),
        ("%%MatrixMarket matrix coordinate real symmetric\n2 3 0\n", 2, "square"),
        ("%%MatrixMarket matrix array real skew-symmetric\n2 2\n0\n3\n0\n", 4, "more entries than the 1"),
        ("%%MatrixMarket matrix coordinate real skew-symmetric\n2 2 1\n1 1 3\n", 3, "diagonal"),
        ("%%MatrixMarket matrix coordinate integer general\n1 1 1\n1 1 1.5\n", 3, "not an integer"),
        (f"%%MatrixMarket matrix coordinate integer general\n1 1 1\n1 1 {2**63}\n", 3, "out of range"),
        ("%%MatrixMarket matrix array real general\n100000 100000\n1\n", 2, "promises 10000000000"),
        (f"%%MatrixMarket matrix array real general\n0 {2**62}\n", 2, "too large"),
        (GENERAL + "% only\n", 3, "ends before the line of sizes"),
        (GENERAL + "2 2\n", 2, "must have 3 numbers"),
        (GENERAL + "2 -2 0\n", 2, "negative"),
        (GENERAL + "2 1e999999999 0\n", 2, "out of range"),
        (GENERAL + f"2 2 {10**15}\n1 1 1\n", 2, "ends after 1"),
        (GENERAL + "2 2 2\n1 1 1\n\n% x\n1 3 1\n", 6, "column index is out of range"),
        (GENERAL + "2 2 1\n0 1 1\n", 3, "count from 1"),
        (GENERAL + "2 2 1\n1 1 1,5\n", 3, "'1,5' is not a number"),
        (GENERAL + "2 2 1\n1 1 1.5abc\n", 3, "not a number"),
        (GENERAL + "2 2 1\n1 1 1e\n", 3, "not a number"),
        (GENERAL + "2 2 1\n1 1 1\0\n", 3, "not a number"),
        (GENERAL + "2 2 1\n1 1 1 5\n", 3, "expected 2 indices and one value"),
        (GENERAL + "2 2 1\n 1 1.5\n", 3, "expected 2 indices and one value"),
        (GENERAL + "% tilery-tensor version=2\n2 2 0\n", 2, "version 2"),
    ],
)
@pytest.mark.parametrize("encode", [str.encode, lambda s: gzip.compress(s.encode())], ids=["plain", "gzip"])
def test_an_invalid_file_names_itself_the_line_and_the_cause(read, encode, content, line, cause):
    tracemalloc.start()
    with pytest.raises(FormatError, match=rf"a\.mtx, line {line}: .*{cause}"):
        read(encode(content))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**8


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.tns", "1 1 1.0\n1 0 1.0\n", "line 2: .*count from 1"),
        ("a.tns", "#\n1 1 1.0\n1 1 1 1.0\n", "line 3: expected 2 indices"),
        ("a.tns", "1,1,1.0\n", "line 1: expected"),
        ("a.tns", "# nothing\n", "shape is unknown"),
        ("a.tns", "", "empty"),
        ("a.txt", "1 1 1.0\n", "no kind of file"),
        ("a.mtx.gz", gzip.compress(PLAIN.encode(), mtime=0)[:-9], "cut short"),
        ("a.tns", "1" * 6_000_000, "longer than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_invalid_files(read, name, content, message):
    with pytest.raises(FormatError, match=f"(?s){name}.*{message}"):
        read(content, name)


def test_options_and_huge_shapes(read):
    tensor = read(FROSTT, "a.tns", format="csc", dtype="float32", shape=(5, 4))
    assert (tensor.format, tensor.dtype, tensor.shape) == ("csc", np.float32, (5, 4))
    huge = read(f"{GENERAL}{10**12} {10**12} 1\n{10**12} 123456 1\n")
    assert (huge.format, checked_entries(huge)) == ("dcsr", {(10**12 - 1, 123455): 1})


@pytest.mark.parametrize("field", ["real", "integer", "complex", "pattern"])
def test_the_libraries_accept_only_what_the_definition_does_and_agree_with_it(rng, field):
    columns = numbers.Columns(2, field)
    pieces = [*"11223 ..ee--+", "0", "999", "e-400", "e400", "9" * 19]
    accepted = 0
    for _ in range(1000):
        words = [str(rng.integers(1, 99)) for _ in columns.types]
        words[rng.integers(len(words)) if rng.random() < 0.2 else -1] = "".join(
            rng.choice(pieces, rng.integers(5))
        )
        line = " ".join(words)
        if table := numbers.parse_in_bulk(line + "\n", columns):
            expected = columns.split(np.array([numbers.parse_line(line.split(), columns)], columns.record))
            assert (np.array(table[0]).tolist(), table[1].tobytes()) == (
                np.array(expected[0]).tolist(),
                expected[1].tobytes(),
            ), line
            accepted += 1
    assert accepted > 30
