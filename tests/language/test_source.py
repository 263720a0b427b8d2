"""Finding a function's text and the names that its annotations use."""

from __future__ import annotations

import functools
import importlib.util
import subprocess
import sys

import pytest

import tilery
import tilery.language as T
from tilery.ir.build import static_ints

FACTORY = """
import tilery.language as T
def program():
    @T.prim_func
    def kernel(A: T.Tensor(1, "int32")):
        A[0] = {}
    return kernel
"""


def shapes(func):
    return [(static_ints(param.shape), param.dtype) for param in func.params]


def stored(func):
    return func.body[0].value.value


def load(path):
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
    exec(compile(path.read_text(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def test_annotations_see_the_locals_of_every_enclosing_function():
    def outer(rows):
        def inner(K, dtype):
            @T.prim_func
            def kernel(K: T.Tensor((rows, K), dtype), V: T.Tensor[(K,), dtype]):
                pass

            return kernel

        return inner(3, "int8")

    assert shapes(outer(2)) == [((2, 3), "int8"), ((3,), "int8")]


def test_annotations_see_the_locals_of_a_function_that_has_returned():
    def make(rows, dtype):
        @tilery.jit
        def factory(columns):
            @T.prim_func
            def kernel(A: T.Tensor((rows, columns), dtype)):
                pass

            return kernel

        @tilery.jit
        def eager(A, B: T.Tensor(rows, dtype), columns: int, option: NotImported = None):  # noqa: F821
            A: T.Tensor((rows, columns), dtype)

        return factory, eager

    factory, eager = make(2, "int8")
    assert shapes(factory.get_tir(3)) == [((2, 3), "int8")]
    assert shapes(eager.get_tir(columns=3)) == [((2, 3), "int8"), ((2,), "int8")]


def test_methods_keep_their_private_names_and_super():
    class Base:
        def offset(self):
            return 1

    class Scaler(Base):
        __scale = 3

        @T.macro
        def scaled(self, x):
            self.__last = x * self.__scale + super().offset()
            return T.__exp(0.0) * self.__last

        def kernel(self, A: T.Tensor(1, "int32")):
            A[0] = self.scaled(2)

    assert stored(T.prim_func(Scaler().kernel)) == 7


def test_other_decorators_may_stand_above_and_below():
    def wrapped(function):
        return functools.wraps(function)(lambda *args: function(*args))

    @wrapped
    @T.macro
    def seven():
        return 7

    @stored
    @T.prim_func
    @wrapped
    def value(A: T.Tensor(1, "int32")):
        A[0] = seven()

    assert value == 7


def test_old_and_new_code_each_trace_their_own_text_after_an_edit(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(FACTORY.format(1))
    old = load(path)
    assert stored(old.program()) == 1
    path.write_text(FACTORY.format(2))
    assert stored(load(path).program()) == 2
    assert stored(old.program()) == 1


def test_code_whose_text_is_gone_is_never_silently_replaced(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(FACTORY.format(1))
    first, second = load(path), load(path)
    path.write_text(FACTORY.format(2))
    with pytest.warns(tilery.TileryWarning, match="edited after it was imported"):
        assert stored(first.program()) == 2
    path.write_text("\n" + FACTORY.format(3))
    with pytest.raises(tilery.CompileError, match="has changed since it was imported"):
        second.program()


@pytest.mark.filterwarnings("error")
def test_a_macro_may_be_defined_in_a_traced_body(tmp_path):
    text = FACTORY.replace("A[0] = {}", "@T.macro\n        def put(): A[0] = T.max(1, 2)\n        put()")
    (path := tmp_path / "fresh.py").write_text(text)
    exec(text, namespace := {})
    assert stored(load(path).program()) == stored(namespace["program"]()) == 2


def test_exec_finds_the_very_text_that_it_ran():
    def define(value):
        decoy, text, namespace = FACTORY.format(0), FACTORY.format(value), {}
        exec(text, namespace)
        return namespace["program"](), decoy

    assert [define(value)[0].body[0].value.value for value in (1, 2)] == [1, 2]


def test_exec_without_a_file_says_what_to_do():
    namespace = {}
    exec(FACTORY.format(1), namespace)
    with pytest.raises(tilery.CompileError, match=r"(?s)source of kernel cannot be found.*from_source"):
        namespace["program"]()


def test_a_program_on_the_command_line_has_source():
    text = FACTORY.format(5) + "print(program().body[0].value.value)"
    done = subprocess.run([sys.executable, "-c", text, "extra"], capture_output=True, text=True, timeout=60)
    assert done.stdout == "5\n", done.stderr
