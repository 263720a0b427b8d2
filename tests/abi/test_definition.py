import pickle

import numpy as np
import pytest

import tilery
import tilery.language as T
from support import programs
from tilery.abi import BufferInfo, KernelExpansion, KernelSettings, ScalarBinding, ScalarInfo, integrate


def test_an_expansion_made_by_hand_becomes_a_definition():
    expansion = KernelExpansion(
        buffers=[
            BufferInfo(0, "a", "float32", "read", True),
            BufferInfo(1, "b", "half", "read_write", False),
        ],
        scalars=[
            ScalarInfo("int32", 1),
            ScalarInfo("float32", 2),
            ScalarInfo(T.int32, 2),
            ScalarInfo("bool", 0),
        ],
        tensor_maps=[BufferInfo(2, "map", "bfloat16", "read", False)],
        body=None,
    )
    definition = integrate(expansion, KernelSettings())
    assert [
        (b.id, b.dtype, b.visibility, b.location, b.has_extended_meta, b.size) for b in definition.buffers
    ] == [
        (0, "float32", "read", "storage", True, None),
        (1, "float16", "read_write", "storage", False, None),
    ]
    assert definition.scalars == (ScalarBinding("float32", 2), ScalarBinding("int32", 3))
    assert [binding.name for binding in definition.tensor_maps] == ["map"]
    assert definition.block_dim == (1, 1, 1) and definition.body is None


def test_settings_reach_the_definition():
    definition = integrate(KernelExpansion(), KernelSettings((8, 4), "named", True, 2))
    assert definition.block_dim == (8, 4, 1)
    options = definition.options
    assert (options.kernel_name, options.debug_symbols, options.cluster_dim) == ("named", True, (2, 1, 1))


@pytest.mark.parametrize("part", [lambda func: func, lambda func: func.body, lambda func: list(func.body)])
def test_a_write_in_the_body_makes_a_buffer_read_write(part):
    buffers = [BufferInfo(0, "X", "float32"), BufferInfo(1, "Y", "float32")]
    definition = integrate(KernelExpansion(buffers, body=part(programs.scale())), KernelSettings())
    assert [(b.visibility, b.size) for b in definition.buffers] == [("read", 8), ("read_write", 8)]


@pytest.mark.parametrize(
    "choice",
    [{"block_dim": (0, 1, 1)}, {"block_dim": (1, 1, 1, 1)}, {"cluster_dim": "2"}, {"kernel_name": "a b;"}],
)
def test_bad_settings_are_refused(choice):
    with pytest.raises(tilery.CompileError, match=next(iter(choice))):
        KernelSettings(**choice)


def test_a_kernel_s_definition_describes_its_parameters(target):
    n = T.dynamic("n")

    @T.prim_func
    def mixed(
        count: T.int32,
        A: T.Tensor((n,), "float32"),
        unused: T.Tensor((2, 3), "int8"),
        alpha: T.float32,
        B: T.Tensor((4,), "float32"),
        more: T.int32,
    ):
        with T.Kernel(n, threads=(4, 2)) as b:
            viewed = T.Tensor((2, 2), "float32", B.data)
            T.atomic_add(viewed[0, 0], A[b] * alpha + count - more)

    definition = tilery.compile(mixed).definition
    assert [(b.id, b.name, b.visibility, b.has_extended_meta, b.size) for b in definition.buffers] == [
        (0, "A", "read", True, None),
        (1, "unused", "read", False, 6),
        (2, "B", "read_write", False, 4),
    ]
    assert definition.scalars == (ScalarBinding("float32", 1), ScalarBinding("int32", 2))
    assert definition.block_dim == (4, 2, 1) and definition.options.kernel_name == "mixed"


def test_a_block_dim_must_agree_with_threads(target):
    assert tilery.compile(programs.scale(), settings=KernelSettings(block_dim=64)).definition.block_dim == (
        64,
        1,
        1,
    )
    with pytest.raises(
        tilery.CompileError, match=r"programs.py:\d+: block_dim=\(32, 1, 1\).*threads=\(64, 1, 1\)"
    ):
        tilery.compile(programs.scale(), settings=KernelSettings(block_dim=32))


@pytest.mark.parametrize(
    "name", ["my_kernel", "main", "exp", "index", "block", "status", "naïve", "tl_entry"]
)
def test_a_kernel_may_have_any_name(target, name):
    kernel = tilery.compile(programs.scale(), [1], settings=KernelSettings(kernel_name=name))
    assert kernel.definition.options.kernel_name == name
    assert name != "my_kernel" or (name in kernel.kernel_source and name in kernel.host_source)
    assert kernel(np.ones(8, np.float32)).tolist() == [2] * 8


def test_debug_symbols_name_the_user_s_file():
    plain = tilery.compile(programs.scale(), target="cpu")
    debugged = tilery.compile(programs.scale(), target="cpu", settings=KernelSettings(debug_symbols=True))
    assert "#line" in debugged.kernel_source and "#line" not in plain.kernel_source
    assert b"programs.py" in debugged.artifact.binary and b"programs.py" not in plain.artifact.binary


def test_an_artifact_is_plain_data_that_makes_the_same_kernel(target):
    kernel = tilery.compile(programs.scale(T.dynamic("n")), [1])
    again = tilery.Kernel(pickle.loads(pickle.dumps(kernel.artifact)))
    assert (again.kernel_source, again.host_source, again.target) == (
        kernel.kernel_source,
        kernel.host_source,
        kernel.target,
    )
    x = np.ones(5, np.float32)
    assert again(x).tolist() == [2] * 5
    with pytest.raises(tilery.ArgumentError, match="dtype float32"):
        again(x.astype(np.int32))
