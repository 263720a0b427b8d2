import numpy as np
import pytest

import tilery
from support.editing import compiled, doubling, tripling
from tilery.engine import callback

X = np.arange(64, dtype=np.float32)


@pytest.fixture(autouse=True)
def unregistering():
    yield
    for kind in ("c", "cuda", "hip", "metal"):
        getattr(callback, f"register_{kind}_postproc")(None)


def test_a_callback_rewrites_cache_hits_too_and_never_enters_the_cache():
    source = compiled().kernel_source

    @callback.register_c_postproc_callback
    def triple(code, target):
        assert (code, target.kind) == (source, "cpu")
        return tripling(code)

    kernel = compiled()
    assert kernel.get_kernel_source() == triple(source, kernel.target)
    np.testing.assert_array_equal(kernel(X), 3 * X)
    np.testing.assert_array_equal(tilery.compile(doubling(), 1, target="interpreter")(X), 2 * X)
    callback.register_c_postproc(None)
    np.testing.assert_array_equal(compiled()(X), 2 * X)


@pytest.mark.parametrize("kind", ["cuda", "hip", "metal"])
def test_a_gpu_callback_leaves_cpu_kernels_alone(kind):
    getattr(callback, f"register_{kind}_postproc_callback")()(lambda code, target: "not C")
    assert not compiled().is_edited


def test_a_callback_that_changes_nothing_is_no_edit():
    compiled()
    callback.register_c_postproc(lambda code, target: code)
    assert compiled().from_cache and not compiled().is_edited


def test_wrong_callbacks_are_refused():
    callback.register_c_postproc(lambda code, target: None)
    with pytest.raises(tilery.CompileError, match="returned None"):
        compiled()
    with pytest.raises(tilery.ArgumentError, match="already"):
        callback.register_c_postproc_callback(override=False)(tripling)
    with pytest.raises(tilery.ArgumentError, match="must be a function"):
        callback.register_c_postproc("text")
