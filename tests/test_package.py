import importlib.metadata

import pytest

import tilery
from support.programs import run_python


@pytest.mark.parametrize("name", tilery.__all__)
def test_every_public_name_resolves(name):
    assert getattr(tilery, name) is not None
    assert name in dir(tilery)


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(tilery, "no_such_name")


def test_the_version_is_the_distribution_s():
    assert tilery.__version__ == importlib.metadata.version("tilery")


def test_jit_stays_the_function_and_nothing_heavy_is_imported():
    loaded = run_python("""
        import sys
        import tilery.jit, tilery.autotuner
        assert callable(tilery.jit) and tilery.JITKernel is tilery.Kernel
        tilery.compile(programs.scale(), [1], target="cpu")(np.ones(8, np.float32))
        tilery.compile(programs.matmul(32, 32, 32, "bfloat16"), target="cpu")
        print(sorted({"torch", "ml_dtypes", "scipy", "typer", "rich"} & sys.modules.keys()))
    """)
    assert loaded == "[]"
