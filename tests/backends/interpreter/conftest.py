import pytest

import tilery
from tilery.errors import KernelError


@pytest.fixture
def run():
    """Run a prim_func in the interpreter, which allocates the outputs at `out_idx`."""

    def run(func, *arguments, out_idx=None):
        return tilery.compile(func, out_idx=out_idx, target="interpreter")(*arguments)

    return run


@pytest.fixture
def fault(run):
    """The error of `kind` that running a prim_func must raise."""

    def fault(kind, func, *arguments, out_idx=None):
        with pytest.raises(KernelError) as caught:
            run(func, *arguments, out_idx=out_idx)
        assert caught.value.kind == kind
        return caught.value

    return fault
