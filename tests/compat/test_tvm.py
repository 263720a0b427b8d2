"""Tests in the style of those written for TVM's TIRx."""

import numpy as np
import pytest

import tilery
from support.toolchains import require_module
from tilery import tvm
from tilery.tvm.ir import PointerType, PrimType, assert_structural_equal
from tilery.tvm.script import tirx as T

BULK_COPY = "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"


def source_of(func, arch="sm_90a"):
    require_module("cuda")
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    with target:
        built = tvm.compile(tvm.IRModule({"main": func}), target=target, tir_pipeline="tirx")
    return built.mod.imports[0].inspect_source()


@T.prim_func
def lone_copy(X: T.Buffer((32,), "float16")):
    T.device_entry()
    T.cta_id([1])
    T.thread_id([1])
    staged = T.alloc_shared([32], "float16")
    for i in T.serial(32):
        staged[i] = X[i]
    there = T.ptx.map_shared_rank(staged.ptr_to([0]), T.int32(1))
    T.ptx.cp_async.bulk.s2c(there, staged.ptr_to([0]), T.int32(64), there)


@T.prim_func
def peek(X: T.Buffer((1,), "uint64")):
    T.device_entry()
    block = T.cta_id([1])
    thread = T.thread_id([1])
    words = T.alloc_shared([2], "uint64")
    far = T.reinterpret(
        PointerType(PrimType("uint64"), "shared"), T.ptx.map_shared_rank(words.ptr_to([0]), 0)
    )
    view = T.decl_buffer([1], "uint64", data=far, scope="shared")
    X[block + thread] = view[0]


def test_a_bulk_copy_compiles_without_a_cluster_and_brings_only_its_own_helpers():
    source = source_of(lone_copy)
    assert BULK_COPY in source and "__cvta_generic_to_shared" in source
    assert "mbarrier.init" not in source and "elect" not in source


def test_a_named_pointer_is_one_typed_bind():
    nodes = []
    tvm.tirx.stmt_functor.post_order_visit(peek.body, nodes.append)
    (bind,) = [node for node in nodes if isinstance(node, tvm.tirx.Bind)]
    assert isinstance(bind.var.ty, PointerType) and bind.var.ty.storage_scope == "shared"
    assert_structural_equal(bind.var.ty, bind.value.ty)
    (load,) = [node for node in nodes if isinstance(node, tvm.tirx.BufferLoad)]
    assert load.buffer.data.same_as(bind.var)
    source = source_of(peek)
    assert "uint64_t* far = " in source and "mapa.u64" in source


@pytest.mark.parametrize("func", [lone_copy, peek])
def test_a_script_reads_back(func):
    assert isinstance(func, tvm.tirx.PrimFunc)
    assert_structural_equal(func, tvm.script.from_source(func.script()))


@pytest.mark.parametrize("target", ["cuda -arch=sm_80", "cpu", "hip -arch=gfx942", "metal"])
def test_a_target_that_lacks_an_instruction_is_named_with_it_and_its_line(target):
    with pytest.raises(tilery.CompileError) as caught:
        tvm.compile(lone_copy, target=target)
    assert target.split()[0] in caught.value.message and "mapa" in caught.value.message
    assert BULK_COPY in caught.value.message
    assert "map_shared_rank" in caught.value.span.text


def test_what_is_compiled_can_be_called():
    @T.prim_func
    def count(X: T.Buffer((8,), "int32")):
        T.device_entry()
        X[T.thread_id([8])] = T.thread_id()

    x = np.zeros(8, np.int32)
    tvm.compile(count, target="cpu")["main"](x)
    tvm.testing.assert_allclose(x, np.arange(8))
    assert tvm.testing.main is not None
