"""`compile` and `par_compile`, and what a `Kernel` says of itself."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support import programs
from tilery import CompileError, PassConfigKey

X = np.ones(8, np.float32)


def test_a_kernel_describes_itself(target, tmp_path, capsys):
    func = programs.axpy(T.dynamic("n"))
    kernel = tilery.compile(func, -1)
    assert kernel.prim_func is func and kernel.target == tilery.Target(target) and kernel.out_idx == [3]
    assert [(p.name, p.dtype, len(p.shape), p.is_scalar) for p in kernel.params] == [
        ("alpha", "float32", 0, True),
        ("X", "float32", 1, False),
        ("shift", "int32", 0, True),
        ("Y", "float32", 1, False),
    ]
    assert (kernel.config, kernel.latency, kernel.ref_latency, kernel.from_cache) == (None, None, None, False)
    adapter = kernel.adapter
    assert kernel.kernel_source == kernel.get_kernel_source() == adapter.kernel_global_source
    assert kernel.host_source == kernel.get_host_source() == adapter.host_kernel_source
    assert "axpy" in kernel.kernel_source and "axpy" in kernel.host_source
    kernel.export_sources(tmp_path / "new" / "kernel.txt", host_path=tmp_path / "host.txt")
    assert (tmp_path / "new" / "kernel.txt").read_text() == adapter.device_kernel_source
    assert (tmp_path / "host.txt").read_text() == kernel.host_source
    kernel.show_source("both")
    assert capsys.readouterr().out == f"{kernel.kernel_source}\n{kernel.host_source}\n"


def test_a_kernel_runs_under_its_other_names(target):
    kernel = tilery.compile(programs.scale(), [1])
    assert kernel.torch_function(X).tolist() == kernel.adapter(X).tolist() == [2] * 8
    assert tuple(kernel.run_once().shape) == (8,)
    kernel.get_profiler().assert_allclose(lambda x: x * 2)


def test_a_module_compiles_its_main_or_its_only_function(target):
    scale, axpy = programs.scale(), programs.axpy()
    assert tilery.compile(tilery.IRModule({"other": axpy, "main": scale})).prim_func is scale
    assert tilery.compile(func=tilery.IRModule({"only": scale})).prim_func is scale
    with pytest.raises(CompileError, match='no function called "main"'):
        tilery.compile(tilery.IRModule({"a": scale, "b": axpy}))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"out_idx": 4}, "position 4, but axpy has 4 parameters"),
        ({"out_idx": [-2]}, "shift, which is a scalar"),
        ({"out_idx": [3, -1]}, "names Y twice"),
        ({"out_idx": "Y"}, "must be an int or a list of ints"),
        ({"settings": {"debug_symbols": True}}, "must be a KernelSettings"),
        ({"pass_configs": ["tl.enable_fast_math"]}, "must be a dict"),
        ({"compile_flags": 3}, "cannot read compile_flags"),
        ({"execution_backend": "interpreter"}, "target='interpreter'"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(tilery.TileryError, match=message):
        tilery.compile(programs.axpy(), **options)


def test_what_is_not_a_program_is_refused_with_a_hint():
    with pytest.raises(CompileError, match="call it first"):
        tilery.compile(programs.scale)
    with pytest.raises(CompileError, match="compiles itself"):
        tilery.compile(tilery.jit(programs.scale))
    with pytest.raises(tilery.ArgumentError, match=r"call tilery\.compile"):
        tilery.JITKernel(programs.scale())


def test_tilelang_s_hints_are_accepted(target):
    configs = {
        PassConfigKey.TL_ENABLE_FAST_MATH: True,
        PassConfigKey.TIR_DISABLE_VECTORIZE: True,
        "any.key": 1,
    }
    kernel = tilery.compile(programs.scale(), [1], "cython", None, "llvm", True, configs)
    assert list(kernel.pass_configs) == ["tl.enable_fast_math", "tir.disable_vectorize", "any.key"]
    assert kernel(X).tolist() == [2] * 8


def test_par_compile_keeps_the_order_and_the_enclosing_target(target):
    kernels = tilery.par_compile([programs.scale(n) for n in (1, 2, 3)], out_idx=[1], num_workers=2)
    assert [kernel(X[: n + 1]).tolist() for n, kernel in enumerate(kernels)] == [[2], [2, 2], [2, 2, 2]]
    assert {kernel.target for kernel in kernels} == {tilery.Target(target)}
    with pytest.raises(CompileError, match="position 3"):
        tilery.par_compile([programs.axpy(), programs.scale()], [3])
    assert tilery.par_compile([programs.axpy(), programs.scale()], [3], ignore_error=True)[1] is None


def test_tilelangs_options_for_compiling_are_accepted(tmp_path):
    hints = {"execution_backend": "tvm_ffi", "target_host": "llvm", "verbose": True, "target": "interpreter"}
    keys = {key: 1 for key in tilery.PassConfigKey if key.startswith("tl.") and "safe_memory" not in key}
    factory = tilery.jit(programs.scale, out_idx=1, debug_root_path=tmp_path, pass_configs=keys, **hints)
    for kernel in (factory(), tilery.compile(programs.scale(), 1, pass_configs=keys, **hints)):
        assert kernel(np.ones(8, np.float32)).tolist() == [2] * 8
    for key in keys:
        assert key == f"tl.{key.name[3:].lower()}"
