"""The module paths and names that TileLang's examples use."""

import subprocess
import sys

import numpy as np
import pytest

import tilery
import tilery.language as T

NAMES = {
    "": "jit compile par_compile autotune JITKernel Profiler PassConfigKey TensorSupplyType DataType Layout "
    "Fragment cdiv next_power_of_2 set_log_level env tvm disable_cache enable_cache is_cache_enabled",
    ".autotuner": "autotune AutoTuner set_autotune_inputs get_autotune_inputs",
    ".math": "cdiv next_power_of_2",
    ".layout": "Layout Fragment make_swizzled_layout make_wgmma_swizzled_layout make_linear_layout",
    ".profiler": "do_bench Profiler TensorSupplyType",
    ".testing": "set_random_seed torch_assert_close main requires_cuda requires_cuda_compute_version "
    "requires_cuda_compute_version_ge requires_cuda_compute_version_eq requires_cuda_compute_version_lt "
    "requires_package",
    ".utils.tensor": "TensorSupplyType get_tensor_supply torch_assert_close",
    ".language.fp8": "determine_fp8_type determine_torch_fp8_type",
    ".carver.arch": "driver CUDA CDNA",
    ".carver.template": "MatmulTemplate",
    ".transform": "PassConfigKey simplify_prim_func",
    ".tileop.base": "GemmWarpPolicy",
    ".cuda.intrinsics": "make_mma_swizzle_layout",
    ".env": "disable_cache",
    ".tvm": "DataType tirx",
    ".tvm.tirx": "const Cast reinterpret Select PrimExpr",
}


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("form", ["from tilery{module} import {name}", "tilery{module}.{name}"])
def test_every_name_is_there_without_pytest_or_pytorch(form):
    uses = [form.format(module=module, name=name) for module in NAMES for name in NAMES[module].split()]
    check = "assert not {'torch', 'pytest'} & set(sys.modules)"
    done = python("-c", "\n".join(["import sys, tilery", *uses, check]))
    assert done.returncode == 0, done.stderr


def test_an_unknown_name_is_an_ordinary_error():
    assert not hasattr(tilery, "nothing")
    with pytest.raises(ImportError):
        from tilery.carver import nothing  # noqa: F401


def test_a_name_that_only_imports_is_refused_when_called():
    from tilery.carver.roller.rasterization import NoRasterization

    with pytest.raises(tilery.CompileError, match="NoRasterization is not supported"):
        NoRasterization()


def test_integer_helpers():
    assert [tilery.cdiv(a, b) for a, b in [(7, 2), (8, 2), (0, 3), (7, -3)]] == [4, 4, 0, -2]
    assert [tilery.math.next_power_of_2(x) for x in (0, 1, 2, 3, 1024, 1025)] == [1, 1, 2, 4, 1024, 2048]


def test_a_persistent_kernel_gets_a_block_for_each_thread(monkeypatch):
    monkeypatch.setenv("TILERY_NUM_THREADS", "3")
    assert tilery.carver.arch.driver.get_num_sms() == 3


def test_fp8_types_by_format():
    from tilery.language.fp8 import determine_fp8_type

    assert (determine_fp8_type(), determine_fp8_type("e5m2")) == ("float8_e4m3fn", "float8_e5m2")
    with pytest.raises(ValueError, match="e4m3"):
        determine_fp8_type("e3m4")


def test_tirx_builds_expressions_in_plain_functions(target):
    from tilery.tvm import DataType, tirx

    def decode(byte: tirx.PrimExpr, half: tirx.PrimExpr):
        nibble = (byte >> (half.astype("uint8") * tirx.const(4, "uint8"))) & tirx.const(15, "uint8")
        bits = tirx.Cast("uint16", nibble) << DataType("float16").bits - 6
        return tirx.Select(nibble == 0, tirx.const(-1, "float16"), tirx.reinterpret("float16", bits))

    @tilery.jit
    def unpack(A: T.Tensor(2, T.uint8)):
        B = T.empty((4,), T.float16)
        with T.Kernel(1):
            tile = T.alloc_shared((4,), T.float16)
            T.annotate_layout({tile: tilery.cuda.intrinsics.make_mma_swizzle_layout(tile)})
            for i in T.Parallel(4):
                tile[i] = decode(A[i // 2], i % 2)
            T.copy(tile, B)
        return B

    assert unpack(np.array([0xEF, 0x0D], np.uint8)).tolist() == [1, 0.5, 0.25, -1]


def test_a_seed_fixes_generated_inputs():
    def draw():
        tilery.testing.set_random_seed(1)
        supply = tilery.utils.tensor.get_tensor_supply(tilery.TensorSupplyType.Randn)
        return [supply(tilery.abi.Param("A", T.float32, (3,))).tolist() for _ in range(2)]

    first = draw()
    assert first == draw()
    assert first[0] != first[1]


def test_cuda_tests_run_on_a_simulator_of_the_version_that_they_ask_for():
    from tilery import testing

    with tilery.Target("cuda-sim -arch=sm_90a"):
        marks = [
            testing.requires_cuda,
            testing.requires_cuda_compute_version_eq(9, 0),
            testing.requires_cuda_compute_version_lt(9),
        ]
        assert [hasattr(mark(lambda: None), "__unittest_skip__") for mark in marks] == [False, False, True]


def test_main_runs_the_calling_files_tests_and_honours_the_skips(tmp_path):
    (tmp_path / "test_mine.py").write_text("""
import tilery.testing

@tilery.testing.requires_cuda
@tilery.testing.requires_cuda_compute_version_ge(9, 0)
def test_gpu(tmp_path): assert False

@tilery.testing.requires_package("tilery.nothing.here")
def test_absent(): assert False

@tilery.testing.requires_package("numpy")
def test_present(tmp_path): assert tmp_path.exists()

if __name__ == "__main__":
    tilery.testing.main()
""")
    done = python(tmp_path / "test_mine.py", "-q")
    assert "1 passed, 2 skipped" in done.stdout
