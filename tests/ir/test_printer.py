"""The examples read back from their scripts, as they are traced and after every pass."""

import numpy as np
import pytest

import tilery
from examples import (
    attention,
    axpy,
    convolution,
    flash_decoding,
    gemv,
    int4_matmul,
    linear_attention,
    matmul,
    norm,
    softmax,
    split_k,
    top_k,
    varlen_attention,
)
from tilery import ir
from tilery.backends.cpu.pipeline import pipeline
from tilery.compiler.driver import SHARED_PIPELINE
from tilery.compiler.split import split_host

X, ROW = np.zeros((100, 100), np.float32), np.zeros(100, np.float32)
EXAMPLES = {
    "attention": lambda: attention.attention.get_tir(seq_len=100, causal=True, dtype="float16"),
    "axpy": lambda: axpy.axpy,
    "convolution": convolution.convolution.get_tir,
    "flash_decoding": flash_decoding.flash_decoding.get_tir,
    "gemv": gemv.gemv,
    "gemv_split": gemv.gemv_split,
    "int4_matmul": int4_matmul.int4_matmul.get_tir,
    "linear_attention": linear_attention.linear_attention.get_tir,
    "linear": lambda: matmul.linear.get_tir(100, 200, 50),
    "layer_norm": lambda: norm.layer_norm.get_tir(X, ROW, ROW),
    "online_softmax": lambda: softmax.online_softmax.get_tir(X),
    "split_k": lambda: split_k.split_k.get_tir(X, X),
    "split_k_atomic": lambda: split_k.split_k_atomic.get_tir(X, X, X),
    "top_k": lambda: top_k.top_k.get_tir(X),
    "varlen_attention": varlen_attention.varlen_attention.get_tir,
}


def read_back(func):
    ir.assert_structural_equal(tilery.from_source(func.script()), func)


def check_passes(func, passes):
    for step in passes:
        before, func = func, ir.verify(step(func))
        if func != before:
            read_back(func)
    return func


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_prints_in_the_ordinary_language_and_reads_back(name):
    func = EXAMPLES[name]()
    read_back(func)
    assert "T.ir." not in func.script()
    assert "T.call" not in func.script()


@pytest.mark.parametrize("name", ["attention", "axpy", "gemv_split", "top_k"])
def test_an_example_reads_back_after_every_cpu_pass(name):
    _, launches = split_host(check_passes(EXAMPLES[name](), SHARED_PIPELINE), ())
    for launch in launches:
        check_passes(launch, pipeline(launch, tilery.Target("cpu -isa=sse2").cpu))
