import pickle
import threading
import warnings

import pytest

import tilery
from support import programs
from tilery import Target, TargetError, TileryWarning
from tilery.drivers import processor
from tilery.drivers.devices import DeviceInfo, DeviceLimits
from tilery.targets import cpu, limits
from tilery.targets import target as target_module


@pytest.fixture(autouse=True)
def _nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(limits, "_warned", set())


@pytest.fixture(autouse=True)
def attached(monkeypatch):
    """The devices of this machine, by kind: none, until a test adds one."""
    devices = {}
    for module in (limits, target_module):
        monkeypatch.setattr(module, "attached", devices.get)
    return devices


@pytest.mark.parametrize(
    "spec, canonical",
    [
        ("c", "cpu"),
        ("llvm", "cpu"),
        ("  cpu  -vector_bytes=64 --isa=avx2", "cpu -isa=avx2 -vector_bytes=64"),
        ({"kind": "cuda", "arch": "sm_90a"}, "cuda -arch=sm_90a"),
        ("cuda-sim", "cuda-sim -arch=sm_80"),
        ("rocm -mcpu=gfx942", "hip -arch=gfx942"),
        ({"kind": "x", "gpu": True, "max_num_threads": 64}, "x -gpu=true -max_threads_per_block=64"),
    ],
)
def test_specs_have_one_canonical_form(spec, canonical):
    target = Target(spec)
    assert str(target) == canonical
    assert len({target, Target(canonical), Target(target), pickle.loads(pickle.dumps(target))}) == 1


@pytest.mark.parametrize(
    "spec, message",
    [
        ("cdua", "did you mean cuda"),
        ("", "names no kind"),
        ({"arch": "sm_80"}, "names no kind"),
        ({"kind": "x"}, "unknown target 'x'"),
        (3, "a string or a dict"),
        ("cuda sm_80", "cannot read 'sm_80'"),
        ("cuda -arch=hopper", "such as sm_80"),
        ("cuda -ach=sm_80", "did you mean arch"),
        ("cpu -isa=avx", "one of avx512vnni, avx512, avx2"),
        ("cpu -vector_bytes=24", "16, 32 or 64"),
        ("interpreter -isa=avx2", "it takes none"),
        ({"kind": "cpu", "gpu": True}, "is no GPU"),
        ({"kind": "metal", "warp_size": 0}, "a positive integer"),
        ({"kind": "metal", "warp_size": True}, "a positive integer"),
    ],
)
def test_a_bad_spec_says_what_is_wrong(spec, message):
    with pytest.raises(TargetError, match=message):
        Target(spec)


def test_auto_is_the_enclosing_target_then_the_environment_then_the_cpu(monkeypatch):
    assert Target("auto").kind == "cpu"
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", "cuda-sim")
    assert Target().kind == "cuda-sim"
    monkeypatch.setenv("TILERY_TARGET", "interpreter")
    with Target("metal") as outer:
        with Target("cuda"):
            assert Target(None).kind == "cuda"
        assert Target() == outer == Target.current()
    assert Target().kind == "interpreter" and Target.current() is None
    monkeypatch.setenv("TILERY_TARGET", "gpu")
    with pytest.raises(TargetError, match="TILERY_TARGET: unknown target 'gpu'"):
        Target()


def test_another_thread_s_target_does_not_enclose_this_one():
    entered, checked = threading.Event(), threading.Event()

    def stay_inside():
        with Target("metal"):
            entered.set()
            checked.wait(60)

    thread = threading.Thread(target=stay_inside)
    thread.start()
    entered.wait(60)
    kind = Target().kind
    checked.set()
    thread.join()
    assert kind == "cpu"


@pytest.mark.parametrize(
    "spec, shared_bytes, warp_size",
    [
        ("cuda -arch=sm_90a", 232448, 32),
        ("cuda -arch=sm_90a -max_shared_memory_per_block=1024", 1024, 32),
        ("cuda-sim", 166912, 32),
        ("hip -arch=gfx942", 65536, 64),
        ({"kind": "vulkan", "max_shared_memory_per_block": 2048, "warp_size": 8}, 2048, 8),
    ],
)
def test_limits_come_from_the_spec_and_then_the_architecture(spec, shared_bytes, warp_size):
    with warnings.catch_warnings(action="error"):
        assert (Target(spec).max_shared_memory_per_block, Target(spec).warp_size) == (shared_bytes, warp_size)


@pytest.mark.parametrize(
    "spec, assumed",
    [
        ("cuda", 49152),
        ("rocm", 65536),
        ("metal", 32768),
        ("opencl", 16384),
        ("vulkan", 16384),
        ("webgpu", 16384),
        ({"kind": "x", "gpu": True}, 16384),
    ],
)
def test_an_assumed_limit_warns_once_per_kind_and_limit(spec, assumed):
    with pytest.warns(TileryWarning) as caught:
        assert [Target(spec).max_shared_memory_per_block for _ in range(3)] == [assumed] * 3
        assert Target(spec).max_threads_per_block >= 128
    assert len(caught) == 2
    assert caught[0].filename == __file__


@pytest.mark.parametrize("kind", ["cuda", "hip", "metal", "opencl", "vulkan", "webgpu"])
def test_an_attached_device_comes_after_the_spec_and_before_the_architecture(attached, kind):
    attached[kind] = DeviceInfo("a GPU", DeviceLimits(1000, 96, 16), "its own")
    arch = {"cuda": "sm_90a"}.get(kind, "gfx942")
    with warnings.catch_warnings(action="error"):
        target = Target({"kind": kind, "arch": arch, "max_threads_per_block": 64})
        assert (target.max_shared_memory_per_block, target.max_threads_per_block, target.warp_size) == (
            1000,
            64,
            16,
        )
    assert (target.arch, Target(kind).arch) == (arch, "its own")
    assert Target("cuda-sim").max_shared_memory_per_block == 166912
    assert Target("auto").kind == ("cuda" if kind == "cuda" else "cpu")


@pytest.mark.parametrize("kind", ["cpu", "interpreter"])
def test_only_gpus_have_limits(kind):
    with pytest.raises(TargetError, match="is no GPU"):
        _ = Target(kind).max_shared_memory_per_block


def test_a_kind_with_no_back_end_is_refused_by_name():
    with pytest.raises(TargetError, match="no back end for the x target"):
        tilery.compile(programs.scale(), target={"kind": "x", "gpu": True})


@pytest.mark.parametrize(
    "arch, features, vector_bytes, registers",
    [
        ("x86_64", "sse4.1 avx2 fma f16c avx512f avx512bw avx512dq avx512vl", 64, 32),
        ("x86_64", "sse4.1 avx2 fma f16c avx512f", 32, 16),
        ("x86_64", "sse4.1 avx2", 16, 16),
        ("aarch64", "neon", 16, 32),
        ("riscv64", "", 16, 16),
    ],
)
def test_a_processor_takes_the_best_instruction_set_that_it_has_whole(
    monkeypatch, arch, features, vector_bytes, registers
):
    monkeypatch.setattr(cpu, "host_arch", lambda: arch)
    monkeypatch.setattr(cpu, "host_features", lambda: frozenset(features.split()))
    model = Target("cpu").cpu
    assert (model.arch, model.vector_bytes, model.vector_registers) == (arch, vector_bytes, registers)
    assert model.runs_here


def test_the_vector_width_can_be_overridden_alone():
    wide = Target("cpu -isa=avx2 -vector_bytes=64").cpu
    assert wide.vector_bytes == 64 and wide.features == Target("cpu -isa=avx2").cpu.features


def test_the_features_found_agree_with_numpy_s():
    from numpy._core._multiarray_umath import __cpu_features__ as known

    for name in ("avx2", "f16c", "avx512f", "avx512bw", "avx512vnni"):
        assert (name in processor.host_features()) == known.get(name.upper(), False)
