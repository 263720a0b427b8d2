import pytest

import tilery
from tilery.notation import parse


@pytest.mark.parametrize(
    "text",
    [
        "y(i) = A(i,j) * x(j) + b(i)",
        "a += -(b(i) + c(i)) * exp(d(i)) / 2.5",
        "a(i) = b(i) - (c(i) - d(i)) * (e(i) * 2.0j)",
        "α = β(ι) * 1e999",  # noqa: RUF001
    ],
)
def test_a_tree_prints_as_its_text(text):
    assert str(parse(text)) == text


def test_brackets_spaces_and_numpy_names_are_other_spellings():
    assert parse("y[i]=\n\tarctan(A[ i , j ])*+s()") == parse("y(i) = atan(A(i,j)) * s")


@pytest.mark.parametrize(
    "text, column, cause",
    [
        ("", 1, "name of the result"),
        ("y(i) A(i)", 6, "'=' or '\\+='"),
        ("y(i) = A(i,j * x(j)", 14, "',' or '\\)'"),
        ("y(i) = A(i,) ", 12, "name of an index"),
        ("y(i) = A(0)", 10, "name of an index"),
        ("y(i) = a(i) +", 14, "found the end"),
        ("y(i) = a(i) ** 2", 14, "found '\\*'"),
        ("y(i) = a(i) $ b(i)", 13, "an operator"),
        ("y(i) = (a(i)", 13, "'\\)'"),
        ("y(i) = sqr(a(i))", 8, "did you mean sqrt"),
        ("y(i) = a(i) + a(i,j)", 15, "2 indices here, but 1"),
        ("Y(i,i) = a(i)", 1, "repeats an index"),
    ],
)
def test_an_error_points_at_its_column(text, column, cause):
    with pytest.raises(tilery.CompileError, match=cause) as raised:
        parse(text)
    message, shown, caret, _ = str(raised.value).splitlines()
    assert message.startswith(f"column {column}:")
    assert (shown, caret) == (f"    {text}", " " * (column + 3) + "^")


@pytest.mark.parametrize(
    "text",
    [
        "a = " + "b + " * 10**6 + "b",
        "a = " + "b + " * 32 + "b",
        "a = " + "(" * 2000 + "b" + ")" * 2000,
        "a = " + "-" * 2000 + "b",
        "a = " + " * ".join(f"b(i{k})" for k in range(17)),
        f"a = b({','.join('i' * 17)})",
    ],
    ids=["characters", "operands", "parentheses", "signs", "indices", "rank"],
)
def test_an_expression_past_a_limit_is_refused(text):
    with pytest.raises(tilery.CompileError, match="limit"):
        parse(text)
