"""What docs/limits.md promises: quick refusals, linear compile time, and an answer to Ctrl-C."""

import cProfile
import functools
import os
import select
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.long_programs import KINDS, deep_program, long_program
from support.toolchains import require_module
from tilery.abi import CompileOptions
from tilery.backends.cfamily.text import Names
from tilery.compiler.driver import VERIFY_PASSES, lower
from tilery.ir import For, LoopKind
from tilery.ir.traversal import walk
from tilery.language import tracer


def kernel(body, launch="1, threads=64"):
    head = f"@T.prim_func\ndef main(A: T.Tensor((512,), 'int32')):\n    with T.Kernel({launch}):\n"
    return tilery.from_source(head + textwrap.indent(body, " " * 8))


def lowered(func, target):
    return lower(func, CompileOptions(target=tilery.Target(target), pass_configs={VERIFY_PASSES: False}))[1]


@pytest.mark.parametrize(
    "allocation, target, words",
    [
        ("T.alloc_shared(2**62, 'int32')", "cpu", "tiles in a block"),
        ("T.alloc_fragment((2**16, 2**16), 'int32')", "interpreter", "tiles in a block"),
        ("T.alloc_local(2**25, 'int32')", "cpu", "tiles in a block"),
        ("T.alloc_local(2**18, 'int32')", "cuda-sim", "local arrays in a thread"),
        ("T.alloc_fragment(2**22, 'int32')", "cuda-sim", "elements"),
        ("T.alloc_shared(2**28, 'int32')", "cuda-sim", "shared memory"),
    ],
)
def test_too_much_tile_memory_is_refused_by_name(allocation, target, words):
    with pytest.raises(tilery.CompileError, match=rf"(?s){words}.*\bhuge\b"):
        lowered(kernel(f"huge = {allocation}\nT.fill(huge, 1)"), target)


def test_too_many_threads_are_refused():
    with pytest.raises(tilery.CompileError, match="threads in a block"):
        lowered(kernel("A[0] = 1", "1, threads=(2**30, 2**30)"), "cpu")


def test_an_endless_python_loop_is_refused(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_STATEMENTS", 100)
    with pytest.raises(tilery.CompileError, match=r"(?s)more than 100 statements.*A\[0\] = k.*T\.serial"):
        kernel("for k in __import__('itertools').count():\n    A[0] = k")


def test_the_deepest_nesting_compiles_and_one_more_is_refused():
    def chain(arms):
        return kernel("if A[0] == 0: A[1] = 0\n" + "".join(f"elif A[0] == {k}: A[1] = {k}\n" for k in arms))

    deepest = chain(range(1, tracer.MAX_NESTING))
    assert lowered(deepest, "cpu") and lowered(deepest, "cuda-sim")
    with pytest.raises(tilery.CompileError, match="nest more than 64 deep"):
        chain(range(1, tracer.MAX_NESTING + 1))


def test_a_sum_of_hundreds_of_integers_compiles():
    a = np.arange(512, dtype=np.int32)
    tilery.compile(kernel("A[0] = sum(A[k] for k in list(range(1, 400)))"), target="cpu")(a)
    assert a[0] == sum(range(400))


def test_a_long_chain_of_halves_compiles(target):
    def largest(A, i):
        return functools.reduce(T.max, [A[i, j] for j in range(70)])

    @T.prim_func
    def main(A: T.Tensor((8, 70), "float16"), B: T.Tensor((8,), "float16")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                B[i] = largest(A, i)

    a = np.random.default_rng(0).standard_normal((8, 70)).astype(np.float16)
    np.testing.assert_array_equal(tilery.compile(main, [1])(a), a.max(1))


def scrambled(x, rounds):
    """Each round uses the last one twice."""
    for _ in range(rounds):
        x = (x ^ (x >> 7)) * 31
    return x


def test_a_plain_helper_that_reuses_its_steps_compiles(target):
    @T.prim_func
    def main(A: T.Tensor((64,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(64):
                A[i] = scrambled(A[i], 20)

    tilery.ir.assert_structural_equal(tilery.from_source(main.script()), main)
    a = np.arange(64, dtype=np.int32)
    expected = scrambled(a, 20)
    tilery.compile(main)(a)
    np.testing.assert_array_equal(a, expected)


@pytest.mark.parametrize(
    "value, words",
    [
        ("reduce(lambda x, _: x * x + x, list(range(40)), A[0]) if A[1] else 0", "100000 operations"),
        ("reduce(lambda x, _: A[x], list(range(40)), 0)", "nested more than 10 deep"),
    ],
)
def test_an_expression_that_would_grow_without_bound_is_refused(value, words):
    with pytest.raises(tilery.CompileError, match=words):
        kernel(f"from functools import reduce\nA[0] = {value}")


def test_any_and_max_take_hundreds_of_values():
    a = np.arange(512, dtype=np.int32)
    func = kernel("A[0] = max(A[k] for k in list(range(1, 400))) + (A[9] in list(range(0, 1200, 3)))")
    tilery.compile(func, target="interpreter")(a)
    assert a[0] == 400


def test_only_so_much_is_unrolled():
    func = kernel(
        "v = T.alloc_var('int32')\nfor i in T.unroll(1000):\n    for j in T.unroll(30):\n"
        "        v = v * A[(i + j) % 64] + 1\nA[T.get_thread_binding() + 64] = v"
    )
    loops = {
        node.var.name: node.kind for node in walk(lowered(func, "cuda-sim")[0].body) if type(node) is For
    }
    assert loops == {"i": LoopKind.SERIAL, "j": LoopKind.UNROLL}


# Some analyses compare a store with up to 48 statements before it, so they are linear only from there.
@pytest.mark.parametrize(
    "spec, kind, count",
    [("cpu", "stores", 40), *((spec, kind, 4) for spec in ("cpu", "cuda-sim") for kind in list(KINDS)[3:])],
)
def test_work_grows_in_step_with_the_statements(spec, kind, count):
    lowered(long_program(kind, 1), spec)
    assert calls(long_program(kind, 3 * count), spec) < 3 * 1.5 * calls(long_program(kind, count), spec)


def test_work_grows_in_step_with_the_nesting_of_divergent_loops():
    lowered(deep_program(1), "cpu")
    assert calls(deep_program(15), "cpu") < 3 * 1.3 * calls(deep_program(5), "cpu")


def test_deeply_nested_divergent_loops_keep_lockstep(rng):
    a = rng.choice(np.float32([0, 1, 1, 1, 1, 1, 1, 2]), (4096, 64))
    results = [
        tilery.compile(deep_program(9), out_idx=1, target=spec)(a)[4094] for spec in ("cpu", "interpreter")
    ]
    np.testing.assert_array_equal(*results)


def calls(func, spec):
    with cProfile.Profile() as profile:
        lowered(func, spec)
    return sum(entry.callcount for entry in profile.getstats())


def test_a_numbered_name_is_free_again_after_its_block():
    names = Names()
    outer = [names.take("x") for _ in range(2)]
    names.enter()
    inner = names.take("x")
    names.leave()
    assert [*outer, inner, names.take("x")] == ["x", "x_1", "x_2", "x_2"]


# Each says "busy" once its long work is under way.
_SLOW_COMPILER = """
    import tilery, sys
    func = tilery.from_source("@T.prim_func\\ndef f(A: T.Tensor(1)):\\n    with T.Kernel(1): A[0] = 1")
    {}
"""
_LONG_WORK = {
    "compile": _SLOW_COMPILER.format("tilery.compile(func, target='cpu')"),
    "par_compile": _SLOW_COMPILER.format("tilery.par_compile([func], target='cpu')"),
    "jit": _SLOW_COMPILER.format("tilery.jit(lambda: func, target='cpu').par_compile([()])"),
    "nvrtc": """
        import threading
        from tilery.drivers import nvrtc
        nvrtc.compile_to_ptx("", "warm.cu")
        threading.Timer(0.3, print, ["busy"], {"flush": True}).start()
        steps = "x = sinf(x) * p[threadIdx.x]; p[(int)x] = x;" * 20000
        nvrtc.compile_source(f"__global__ void k(float* p, float x) {{ {steps} }}", "k.cu", "sm_80")
    """,
    "simulation": """
        import threading
        from tilery import ptxsim
        threading.Timer(0.3, print, ["busy"], {"flush": True}).start()
        ptx = ".version 8.0 .target sm_80 .entry k() { .reg .b32 %r; mov.b32 %r, 0; ret; }"
        ptxsim.run(ptx, "k", 2**30, 32, [])
    """,
}


@pytest.mark.parametrize("work", _LONG_WORK)
def test_an_interrupt_ends_long_work_and_every_process_of_it(work, tmp_path):
    if work == "nvrtc":
        require_module("cuda")
    # Like a compiler's driver, it leaves the work to a child. That holds the pipe open while it lives.
    compiler = tmp_path / "cc"
    compiler.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exec echo slow\n'
        f"(echo busy; exec sleep 90) > {tmp_path}/pipe &\nwait\n"
    )
    compiler.chmod(0o700)
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(reader, True)
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with open(tmp_path / "pipe", "wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-c", script + textwrap.dedent(_LONG_WORK[work])],
            stdout=output,
            stderr=subprocess.PIPE,
            env={**os.environ, "TILERY_CC": str(compiler), "TILERY_DISABLE_CACHE": "1"},
        )
    with process, open(reader, "rb", buffering=0) as pipe:
        try:
            assert pipe.readline() == b"busy\n", process.stderr.read()
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30)[1].endswith(b"KeyboardInterrupt\n")
            while select.select([pipe], [], [], 30)[0]:
                if not pipe.read(64):
                    return
            pytest.fail("a process outlived the interrupt")
        finally:
            process.kill()
