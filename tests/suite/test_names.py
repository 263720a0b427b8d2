"""A user's names, paths and messages stay text: they neither break nor alter what is generated."""

import keyword
import re
import runpy

import numpy as np
import pytest

import tilery
from tilery.backends.cfamily.text import without_comments

# Words of each language and its headers that no generated kernel happens to use.
FOREIGN_WORDS = """
    auto char do double enum extern goto long register short signed sizeof struct switch typedef union asm
    volatile restrict typeof bool true linux unix errno stdin NULL EOF INFINITY NAN INT32_MAX size_t main
    _Bool __restrict__ __asm__ __LINE__ __func__ defined P_tmpdir L_tmpnam SEEK_SET FILENAME_MAX INT8_WIDTH
    new delete this template typename operator namespace xor std char8_t blockDim gridDim warpSize dim3 float4
    half kernel global_ local constant private image2d_t sampler_t uniform M_PI FLT_MAX CLK_LOCAL_MEM_FENCE
    device thread threadgroup vertex fragment metal fn let var loop override target filter set ref vec4 f32
    array ptr mat2x2 sampler tl_ TL_ tl_exp_float32 v v_ _ __ x__y größe groe 变量 数据 ß é e
"""
MESSAGE = "%n %s %% {0} {} $T @self \"quoted\" 'c' \\ ??/ ??) */ /* // é \U0001f600 #line 1\nnext\r\u2028\\"
FOLDER = "a b'c\"d\\e%n$(f)`g`;*/??/é\nh"

PROGRAM = """
import tilery.language as T

@T.prim_func
def {name}(Xs: T.Tensor((512,), "int32"), Fs: T.Tensor((16, 16)), Ys: T.Tensor((16, 17)), ns: T.int32):
    with T.Kernel(2, threads=32) as bs:
{bindings}
        ts, us = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
        rs = T.alloc_fragment((16,), "float32")
        T.copy(Fs, ts)  # */ #error a comment ended /* " ??/ \\
        T.gemm(ts, ts, us, clear_accum=True)  # printf("%n"); __global__ void f() {{ #include <none>
        T.reduce_max(us, rs)
        for ks, js in T.Parallel(16, 16):
            T.atomic_add(Ys[ks, js], T.exp(us[ks, js] - rs[ks]) + T.abs(T.floor(Fs[ks, js])))
        if bs == 0:
            Ys[0, 16] = ({total}) // ns
            T.print(ns, {message!r})
        T.device_assert(ns > 0, {message!r})
"""


def program(folder, name="plain", words=(), message="plain"):
    """A kernel of many kinds of operation, with a value called by each of `words` alive throughout."""
    folder.mkdir(parents=True, exist_ok=True)
    bindings = "".join(f"        {word} = Xs[{index}]\n" for index, word in enumerate(words))
    total = " + ".join(f"({' + '.join(words[at : at + 16])})" for at in range(0, len(words), 16)) or "Xs[0]"
    file = folder / "-o kernel.py"
    file.write_text(PROGRAM.format(name=name, bindings=bindings, total=total, message=message), "utf-8")
    return runpy.run_path(str(file))[name]


def run(kernel, n=1):
    result = np.zeros((16, 17), np.float32)
    kernel(np.arange(512, dtype=np.int32), np.ones((16, 16), np.float32), result, n)
    assert (result[:, :16] == 4).all()
    return result[0, 16]


def is_emulated(target):
    return tilery.Target(target).kind == "cpu" and not tilery.Target(target).cpu.runs_here


def test_every_word_of_the_generated_source_may_be_a_name(target, tmp_path):
    if is_emulated(target):
        pytest.skip("the emulator's standard output carries its results")
    generated = without_comments(tilery.compile(program(tmp_path / "first")).kernel_source)
    words = {*re.findall(r"\b[A-Za-z_]\w*", generated), *FOREIGN_WORDS.split()}
    taken = {*keyword.kwlist, *re.findall(r"\b(?:T|\ws)\b", PROGRAM)}
    words = sorted(words - taken)
    func = program(tmp_path / "second", words=words)
    tilery.ir.assert_structural_equal(tilery.from_source(func.script()), func)
    assert run(tilery.compile(func)) == sum(range(len(words)))


def test_paths_messages_and_quoted_lines_stay_text(target, survives_faults, tmp_path, capfd, monkeypatch):
    if is_emulated(target):
        pytest.skip("the emulator's standard output carries its results")
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / FOLDER / "cache"))
    monkeypatch.setenv("TILERY_DUMP_DIR", str(tmp_path / FOLDER / "dump"))
    func = program(tmp_path / FOLDER, "größe", message=MESSAGE)
    kernel = tilery.compile(func, settings=tilery.abi.KernelSettings(debug_symbols=True))
    run(kernel)
    assert capfd.readouterr().out == f"[block 0] {MESSAGE}: 1\n"
    with pytest.raises(tilery.KernelError) as caught:
        run(kernel, -1)
    assert MESSAGE in caught.value.message
    assert caught.value.span.file == func.span.file
    tilery.ir.assert_structural_equal(tilery.from_source(func.script()), func)


def test_an_export_keeps_them_as_text_too(target, tmp_path, capfd):
    if target == "interpreter" or is_emulated(target):
        pytest.skip("it has no export that runs here")
    func = program(tmp_path / FOLDER, "free", ["errno", "größe", "tl_entry"], MESSAGE)
    tilery.compile(func).export(tmp_path / FOLDER / "export")
    assert run(tilery.load(tmp_path / FOLDER / "export")) == 3
    assert capfd.readouterr().out == f"[block 0] {MESSAGE}: 1\n"


@pytest.mark.parametrize("name", ["exp", "fopen", "kernel", "变量"])
def test_a_kernel_may_have_any_name(name):
    func = tilery.from_source(
        f"@T.prim_func\ndef {name}(A: T.Tensor((2,))):\n"
        "    with T.Kernel(1, threads=1):\n        A[0] = T.exp(A[1])\n        if A[1] > 0: T.print(A[1])\n"
    )
    a = np.zeros(2, np.float32)
    tilery.compile(func)(a)
    assert a.tolist() == [1, 0]
