"""The back end builds with every supported compiler, for this processor and for others."""

import importlib.util
import shutil

import numpy as np
import pytest

import tilery
import tilery.language as T
from support import arrays, programs
from support.neon import NEON, compile_for_neon, require_neon
from support.toolchains import require
from tilery.backends.cpu import device
from tilery.drivers.processor import host_arch


@pytest.mark.parametrize("compiler", ["gcc", "clang", "ziglang"])
def test_the_runtime_and_kernels_build_with(compiler, tmp_path):
    is_wheel = compiler == "ziglang"
    require(bool(importlib.util.find_spec(compiler) if is_wheel else shutil.which(compiler)), compiler)
    programs.run_python(
        """
        rng = np.random.default_rng(0)
        a, b = (rng.integers(-4, 5, shape).astype(np.float16) for shape in [(70, 50), (50, 90)])
        c = tilery.compile(programs.matmul(70, 90, 50, "float16"), [2], target="cpu")(a, b)
        assert (c == a.astype(np.float32) @ b.astype(np.float32)).all()
        from support.specialised import specialised_matmul
        assert (tilery.compile(specialised_matmul(70, 90, 50), [2], target="cpu")(a, b) == c).all()
        y = tilery.compile(programs.softmax(70, 90), [1], target="cpu")(c / 20)
        np.testing.assert_allclose(y, np.exp(c / 20) / np.exp(c / 20).sum(1, keepdims=True), rtol=1e-5)
        """,
        TILERY_CACHE_DIR=tmp_path,
        # The wheel is found, and works, with nothing at all on the PATH.
        **({"TILERY_CC": "", "PATH": tmp_path} if is_wheel else {"TILERY_CC": compiler}),
    )
    assert len(list(tmp_path.glob("runtime/*.so"))) == 1


def test_neon_kernels_run_under_emulation(rng):
    a, b = arrays.small(rng, (70, 50), "bfloat16"), arrays.small(rng, (50, 90), "bfloat16")
    c = compile_for_neon(programs.matmul(T.dynamic("m"), 90, 50, "bfloat16"), [2])(a, b)
    arrays.assert_same(c, a.astype(np.float32) @ b.astype(np.float32))
    x = arrays.normal(rng, (9, 37))
    exact = np.exp(x.astype(np.float64))
    arrays.assert_close(
        compile_for_neon(programs.softmax(9, 37), [1])(x), exact / exact.sum(1, keepdims=True)
    )


def test_emulated_calls_take_scalars_aliases_and_views():
    y = np.ones(8, np.float32)
    compile_for_neon(programs.axpy())(2.0, y, 3, y)
    assert y.tolist() == [6] * 8
    memory = np.arange(12, dtype=np.float32).reshape(3, 4)
    compile_for_neon(programs.strided_copy())(memory[::-1, ::2], memory[:, 1::2])
    assert memory.tolist() == [[0, 8, 2, 10], [4, 4, 6, 6], [8, 0, 10, 2]]


@pytest.mark.skipif(host_arch() == "aarch64", reason="NEON runs here")
def test_a_kernel_for_another_processor_compiles_but_refuses_to_run():
    require_neon()
    kernel = tilery.compile(programs.scale(), [1], target=NEON)
    assert "scale" in kernel.kernel_source
    with pytest.raises(tilery.TargetError, match="compiled for aarch64"):
        kernel(np.ones(8, np.float32))


def with_prelude(prelude):
    @T.prim_func
    def one(A: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1, prelude=prelude):
            A[0] = 1

    return one


def test_flags_for_a_c_compiler_reach_it_and_the_rest_leave_a_remark():
    flags = ["-O3 --use_fast_math", "-Xptxas", "-O9", "-ftz=true", "-std=c++17", "-ffast-math", "-D", "SET=3"]
    program = with_prelude("#if SET != 3 || defined __FAST_MATH__\n#error\n#endif")
    kernel = tilery.compile(program, [0], target="cpu", compile_flags=flags)
    assert kernel().tolist() == [1]
    ignored = [remark.split()[3] for remark in kernel.remarks if remark.startswith("the compile flag")]
    assert ignored == ["--use_fast_math", "-Xptxas", "-ftz=true", "-std=c++17", "-ffast-math"]
    with pytest.raises(tilery.CompileError, match="does not accept the flag -mno-such-thing"):
        tilery.compile(programs.scale(), target="cpu", compile_flags="-mno-such-thing")


@pytest.mark.parametrize(
    "prelude, message",
    [
        ("int fine;\nint broken = missing;", r"mistake in its line 2 \(int broken = missing;\).*missing"),
        ("#include <cuda_no_such.h>", r"mistake in its line 1 .*cuda_no_such\.h"),
        ("int one;", "conflicts with the kernel's own code"),
    ],
)
def test_a_mistake_in_a_prelude_is_worded_at_the_user_s_line(prelude, message):
    with pytest.raises(tilery.CompileError, match=message) as caught:
        tilery.compile(with_prelude(prelude), target="cpu")
    assert "T.Kernel" in caught.value.source_text
    assert "error:" not in str(caught.value) and caught.value.__cause__ is None


def test_generated_code_that_does_not_compile_is_reported_as_our_bug(monkeypatch):
    monkeypatch.setattr(device, "emit_device", lambda *arguments: "this is not C")
    with pytest.raises(tilery.CompileError, match="a bug in Tilery") as caught:
        tilery.compile(programs.scale(), target="cpu")
    assert "error:" not in str(caught.value)
