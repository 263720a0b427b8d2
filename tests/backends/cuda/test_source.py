"""The generated CUDA, and what NVRTC makes of it. None of this needs a GPU."""

import re

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, normal
from support.editing import doubling
from support.toolchains import require_module
from tilery.abi import KernelSettings
from tilery.backends.cuda.inline_ptx import helper_name, helper_text
from tilery.drivers.nvrtc import compile_source
from tilery.engine.callback import register_cuda_postproc
from tilery.ir.ptx import Instruction

require_module("cuda")

X = np.arange(64, dtype=np.float32)


def compiled(target="cuda-sim", **options):
    return tilery.compile(doubling(), [1], target=target, **options)


def test_the_source_needs_no_header_and_defines_only_what_it_uses():
    source = compiled().kernel_source
    assert "#include" not in source and "#line" not in source and "__forceinline__" not in source
    assert "void __launch_bounds__(128) double_it(const float* __restrict__ X, float* Y)" in source
    assert "/* T.copy(X[b * tile], first) */" in source


@pytest.mark.filterwarnings("ignore:the cuda target does not give")
@pytest.mark.parametrize("arch", ["", "sm_75", "sm_90a", "sm_120"])
def test_cuda_compiles_with_no_device(arch, tmp_path, capsys):
    kernel = compiled(f"cuda -arch={arch}" if arch else "cuda")
    assert re.search(rf"^\.target {arch or 'sm_'}", kernel.get_ptx(), re.MULTILINE)
    assert kernel.resources.registers > 0
    assert (kernel.resources.spill_bytes, kernel.resources.shared_bytes) == (0, 256)
    if arch == "sm_90a":
        kernel.export_sass(tmp_path / "new" / "kernel.sass")
        assert "BAR.SYNC" in (tmp_path / "new" / "kernel.sass").read_text()
        kernel.show_ptx()
        assert capsys.readouterr().out == kernel.get_ptx() + "\n"


def test_an_architecture_that_nvrtc_lacks_is_named():
    with pytest.raises(tilery.TargetError, match=r"(?s)cannot compile for sm_52.*sm_80"):
        compiled("cuda -arch=sm_52")


def test_other_targets_have_no_ptx():
    kernel = compiled("interpreter")
    assert kernel.resources is None
    with pytest.raises(tilery.TargetError, match="interpreter target, which has no PTX"):
        kernel.get_ptx()


@pytest.mark.parametrize("threads", [32, 1024])
def test_spills_are_counted_and_remarked_on(threads):
    @T.prim_func
    def hoard(A: T.Tensor((80, threads))):
        with T.Kernel(1, threads=threads):
            tx = T.get_thread_binding()
            held = T.alloc_local(80, "float32")
            for i in T.unroll(80):
                held[i] = A[i, tx]
            T.sync_threads()
            for i in T.unroll(80):
                A[i, tx] = held[79 - i]

    kernel = tilery.compile(hoard, target="cuda -arch=sm_80")
    if threads == 32:
        assert kernel.resources.registers > 80 and kernel.resources.spill_bytes == 0 and not kernel.remarks
    else:  # Then a thread has 64 registers.
        assert f"spills {kernel.resources.spill_bytes} bytes" in kernel.remarks[0]


@pytest.mark.parametrize("name", ["norm", "main", "class", "threadIdx", "CUDART_VERSION", "größe", "A7"])
def test_any_name_can_be_a_kernels(name):
    assert (compiled(settings=KernelSettings(kernel_name=name))(X) == 2 * X).all()


def test_names_shadow_nothing_that_the_source_needs():
    @T.prim_func
    def program(blockIdx: T.Tensor(8), uint4: T.Tensor(8), this: T.int32):
        with T.Kernel(2, threads=4) as threadIdx:
            shared = T.alloc_shared(8, "float32")
            fmaxf = T.max(blockIdx[this], 0)
            T.copy(blockIdx, shared)
            for max in T.Parallel(4):
                uint4[threadIdx * 4 + max] = T.max(shared[T.max(max, this)], fmaxf)

    out = tilery.compile(program, [1], target="cuda-sim")(X[:8], 2)
    assert out.tolist() == [2, 2, 2, 3] * 2


def test_flags_and_the_prelude_reach_nvrtc():
    @T.prim_func
    def program(A: T.Tensor(1)):
        with T.Kernel(1, prelude='static_assert(SCALE == 2, "another scale");'):
            A[0] = 1

    tilery.compile(program, target="cuda-sim", compile_flags="-DSCALE=2")
    with pytest.raises(tilery.CompileError, match="another scale"):
        tilery.compile(program, target="cuda-sim", compile_flags="-DSCALE=3")
    with pytest.raises(tilery.CompileError, match="--no-such-flag"):
        tilery.compile(program, target="cuda-sim", compile_flags="--no-such-flag")


def test_flags_that_only_nvcc_takes_are_ignored_with_a_remark():
    flags = (
        "-O3 --expt-relaxed-constexpr -Xcompiler -fPIC --ptxas-options=-v,--register-usage-level=10 -DNDEBUG"
    )
    kernel = compiled(compile_flags=flags)
    assert [note.split()[3] for note in kernel.remarks] == ["-O3", "--expt-relaxed-constexpr", "-Xcompiler"]


def test_maths_is_approximate_only_on_request():
    @T.prim_func
    def program(A: T.Tensor(2)):
        with T.Kernel(1, threads=1):
            A[0] /= A[1]

    assert "div.rn.f32" in tilery.compile(program, target="cuda-sim").get_ptx()
    fast = tilery.compile(program, target="cuda-sim", pass_configs={"tl.enable_fast_math": True})
    assert "div.approx" in fast.get_ptx()


@pytest.mark.parametrize("dtype, word", [("float16", "f16"), ("bfloat16", "bf16")])
def test_halves_are_rounded_in_pairs(rng, dtype, word):
    @T.prim_func
    def program(A: T.Tensor(1024), B: T.Tensor(1024, dtype)):
        with T.Kernel(1):
            for i in T.Parallel(1024):
                half = A[i] / 2
                B[i] = half + half / 2

    kernel, a = tilery.compile(program, [1], target="cuda-sim"), normal(rng, 1024)
    assert_same(kernel(a), (a / 2 + a / 4).astype(dtype))
    assert f"cvt.rn.{word}x2.f32" in kernel.get_ptx() and f"cvt.rn.{word}.f32" not in kernel.get_ptx()


def test_debug_symbols_point_into_the_users_file():
    kernel = compiled(settings=KernelSettings(debug_symbols=True))
    assert re.search(r'^#line \d+ ".*support/editing\.py"$', kernel.kernel_source, re.MULTILINE)
    assert "support/editing.py" in kernel.get_ptx()
    kernel(X)
    assert "T.copy(X[b * tile], first)" in [span.text for span in kernel.last_report.by_line]


def test_the_cuda_callback_rewrites_what_the_simulator_runs():
    register_cuda_postproc(lambda code, _: code.replace("2.0f", "3.0f"))
    try:
        assert (compiled()(X) == 3 * X).all()
    finally:
        register_cuda_postproc(None)


def test_a_dump_can_be_edited(tmp_path, monkeypatch):
    monkeypatch.setenv("TILERY_DUMP_DIR", str(tmp_path))
    compiled()
    (dumped,) = tmp_path.glob("double_it-*.cu")
    dumped.write_text(dumped.read_text().replace("2.0f", "5.0f"))
    monkeypatch.setenv("TILERY_OVERRIDE_DIR", str(tmp_path))
    with pytest.warns(tilery.TileryWarning, match="override"):
        assert (compiled()(X) == 5 * X).all()


def test_a_mistake_in_an_edit_names_its_line():
    kernel = compiled()
    with pytest.raises(tilery.CompileError, match="undefined") as caught:
        kernel.with_source(kernel.kernel_source.replace("2.0f", "factor"))
    assert caught.value.span.file.startswith("<edited double_it") and "factor" in caught.value.source_text


@pytest.mark.parametrize(
    "old, new, message",
    [
        (" double_it(", " other(", "not define the kernel double_it"),
        ("float* Y", "float* Y, int n", "has 3 par"),
    ],
)
def test_an_edit_keeps_the_kernel_and_its_parameters(old, new, message):
    kernel = compiled()
    with pytest.raises(tilery.CompileError, match=message):
        kernel.with_source(kernel.kernel_source.replace(old, new))


def test_an_instruction_that_the_architecture_lacks_is_named_with_its_line():
    @T.prim_func
    def program():
        with T.Kernel(1):
            T.ir.evaluate(T.call("async_commit", dtype=T.int32))

    assert "cp.async.commit_group" in tilery.compile(program, target="cuda -arch=sm_80").get_ptx()
    with pytest.raises(tilery.CompileError, match=r"test_source\.py:\d+: .*sm_75.*cp\.async\.commit_group"):
        tilery.compile(program, target="cuda -arch=sm_75")


def test_a_row_becomes_a_helper_that_assembles():
    row = Instruction(
        "d: inout f32[n/2], p: shared, flag: pred, n: const, op: add|mul -> pred",
        ".reg .f32 x;\n.reg .u32 lane;\nld.shared.f32 x, [$p];\n"
        "@$flag st.shared.v2.f32 [$p], $d;\n$op.f32 x, x, x;\n"
        "mov.u32 lane, %laneid;\nsetp.eq.u32 $result, lane, $n;",
    )
    words = {"n": "4", "op": "mul"}
    name = helper_name("probe", words)
    helper = helper_text(name, row, words).replace("static inline", "__device__")
    caller = "__global__ void k(float* d) { __shared__ float s[2]; d[2] = tl_probe_4_mul(d, s, 1); }"
    ptx = compile_source(f"{helper}\n{caller}", "probe.cu", "sm_80").ptx
    assert "mul.f32 x, x, x;" in ptx and "lane, %laneid;" in ptx and "setp.eq.u32 p_result, lane, 4;" in ptx
