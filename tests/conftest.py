"""What all tests share: a private cache, seeded property tests, and the `target` fixture."""

import contextlib
import os
import re
import shutil
import tempfile
import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import tilery
from support import refusals
from support.toolchains import require, require_module
from tilery.compiler import compile_cached
from tilery.drivers.devices import devices
from tilery.passes import runner

DEFAULT_TARGETS = "interpreter,cpu"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    # The fixtures hold no state that one example could leave for the next.
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    group = parser.getgroup("tilery")
    group.addoption(
        "--targets",
        default=DEFAULT_TARGETS,
        help=f'values of the `target` fixture, such as "cpu -isa=avx2,cpu -isa=neon" ({DEFAULT_TARGETS})',
    )
    group.addoption("--share", type=float, default=1.0, help="run only this fraction of the tests")
    group.addoption("--cached", action="store_true", help="run each kernel as loaded from the disk cache")
    group.addoption("--sanitize", choices=["address", "thread"], help="run CPU kernels under a sanitiser")
    group.addoption("--replay", action="store_true", help="repeat each simulated launch on a CUDA device")
    group.addoption("--share-seed", default="0", help="picks which tests --share runs")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a CUDA device, and skips where there is none")
    runner.verify_by_default = True
    cache = tempfile.mkdtemp(prefix="tilery-tests-")
    environment = pytest.MonkeyPatch()
    environment.setenv("TILERY_CACHE_DIR", cache)
    for name in os.environ.keys() - {"TILERY_CACHE_DIR", "TILERY_CC", "TILERY_NUM_THREADS"}:
        if name.startswith(("TILERY_", "TILELANG_")) and name not in (
            "TILERY_REQUIRE_TOOLCHAINS",
            "TILERY_TEST_SEEDS",
        ):
            environment.delenv(name)
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    config.add_cleanup(environment.undo)


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames and not _parametrizes_target(metafunc):
        specs = [spec.strip() for spec in metafunc.config.getoption("targets").split(",")]
        if _runs_on_device(metafunc):
            specs.append(pytest.param("cuda", marks=pytest.mark.gpu, id="cuda-device"))
        metafunc.parametrize("target", specs, indirect=True)


def _runs_on_device(metafunc):
    """`-m gpu` adds an attached CUDA device as a target of the shared suite, the examples and `ops`."""
    is_shared = metafunc.definition.path.parent.name in ("suite", "examples", "ops")
    return is_shared and re.search(r"(?<!not )\bgpu\b", metafunc.config.getoption("markexpr"))


def _parametrizes_target(metafunc):
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0]
        if "target" in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


def pytest_collection_modifyitems(config, items):
    share, seed = config.getoption("share"), config.getoption("share_seed")
    if share < 1:
        draws = {item: zlib.crc32(f"{seed} {item.nodeid}".encode()) / 2**32 for item in items}
        config.hook.pytest_deselected(items=[item for item in items if draws[item] >= share])
        items[:] = [item for item in items if draws[item] < share]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except tilery.CompileError as error:
        if refusals.is_expected(error, tilery.Target().kind):
            pytest.xfail(error.message)
        raise


@pytest.fixture(autouse=True)
def _no_kernel_is_cached():
    """A test compiles afresh, whatever ran before it. Each xdist worker has a cache of its own."""
    shutil.rmtree(os.path.join(os.environ["TILERY_CACHE_DIR"], "kernels"), ignore_errors=True)


@pytest.fixture(autouse=True)
def _through_the_cache(request, monkeypatch):
    def compile_twice(func, options):
        compile_cached(func, options)
        compiled = compile_cached(func, options)
        assert compiled.from_cache
        return compiled

    if request.config.getoption("cached"):
        for user in ("tilery.compiler.editing", "tilery.kernel.kernel"):
            monkeypatch.setattr(f"{user}.compile_cached", compile_twice)


@pytest.fixture(autouse=True)
def _under_a_sanitizer(request):
    if what := request.config.getoption("sanitize"):
        from support.sanitizers import sanitizing

        with sanitizing(what):
            yield
    else:
        yield


@pytest.fixture(autouse=True)
def _replayed_on_a_device(request):
    if request.config.getoption("replay"):
        from support.replaying import replaying

        with replaying():
            yield
    else:
        yield


@pytest.fixture
def target(request):
    """Each target's spec in turn. It is also the enclosing `Target`, so `"auto"` means it."""
    with tilery.Target(request.param) as chosen, _able_to_run(chosen):
        yield request.param


def _able_to_run(target):
    if target.kind == "cuda" and not devices("cuda"):
        pytest.skip("needs a CUDA device")
    if target.kind == "cuda-sim":
        require_module("cuda")
    if target.kind == "opencl":
        require(bool(devices("opencl")), "pyopencl and an OpenCL device")
    if target.kind in ("vulkan", "webgpu"):
        require(bool(devices(target.kind)), "wgpu and a device for it")
    if target.kind in ("hip", "metal") and not devices(target.kind):
        from support.stand_ins import standing_in

        return standing_in(target)
    if target.kind != "cpu" or target.cpu.runs_here:
        return contextlib.nullcontext()
    if target.cpu.arch != "aarch64":
        pytest.skip(f"this processor cannot run {target}")
    from support.neon import emulating

    return emulating()


@pytest.fixture
def survives_faults(target):
    """For a test whose kernel fails a check."""
    if tilery.Target(target).kind == "cuda":
        pytest.skip("a failed check on a CUDA device ends the context of the whole process")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def torch():
    return require_module("torch")
