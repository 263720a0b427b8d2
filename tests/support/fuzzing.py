"""Damages valid inputs at random, and feeds them to each reader. Only a TileryError may come of it.

To run many: `cd tests && python -m support.fuzzing COUNT [READER...]`
"""

import json
import random
import re
import shutil
import sys
import tempfile
import traceback
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

import tilery
from tilery import ptxsim, sparse
from tilery.backends.gpu.host.program import Program
from tilery.kernel.export import manifest

_TOKEN = re.compile(r"%?\w+|\s+|.", re.DOTALL)
_ODD_TEXTS = [
    *["", "0", "-1", "1.5", "1e999", "nan", "0x", "007", "2147483648", "9" * 20, "9" * 5000, "²", "٣", "é"],
    *["\0", "\ufeff", "\udc80", "\r", "\n", "\t", "(" * 2000, "{" * 2000, "-" * 2000, "/*", "None"],
    *"()[]{}<>,;:.=+-*/%@!|\"'\\#",
]
_ODD_VALUES = [None, True, -1, 0, 2**70, 1.5, "", "x", "../x", "\0", [], [[]], [1], {}, {"a": 1}]

SCRIPT = """
@T.prim_func
def main(A: T.Tensor((T.dynamic("n"), 16), "float16"), B: T.Tensor((16, 16), "float32"), k: T.int32):
    with T.Kernel(2, threads=32) as b:
        S = T.alloc_shared((16, 16), "float16")
        F = T.alloc_fragment((16, 16), "float32")
        T.clear(F)
        for s in T.Pipelined(3, num_stages=2):
            T.copy(A[16 * s : 16 * s + 16, 0:16], S)
            T.gemm(S, S, F, transpose_B=True)
        for i, j in T.Parallel(16, 16):
            if j < k and b == 0:
                B[i, j] = T.max(F[i, j], 0.5) / 2
"""
PTX = """
.version 8.0
.target sm_80
.address_size 64
.file 1 "k.cu"
.global .align 4 .b32 table[2] = {1, 2};
.func (.param .b32 out) twice(.param .b32 in) {
    .reg .b32 %x; ld.param.b32 %x, [in]; shl.b32 %x, %x, 1; st.param.b32 [out], %x; ret;
}
.visible .entry k(.param .u64 data, .param .u32 n) .maxntid 32, 1, 1 {
    .reg .pred %p<2>; .reg .b32 %r<9>; .reg .f32 %f<3>; .reg .b64 %rd<4>;
    .shared .align 16 .b8 tile[128];
    .loc 1 3 0
    ld.param.u64 %rd1, [data]; ld.param.u32 %r1, [n]; mov.u32 %r2, %tid.x;
    mul.wide.u32 %rd2, %r2, 8; add.s64 %rd3, %rd1, %rd2;
    ld.global.v2.f32 {%f1, %f2}, [%rd3];
    mov.u32 %r3, tile; mad.lo.s32 %r4, %r2, 4, %r3;
    fma.rn.f32 %f1, %f1, %f2, 0f3F800000; st.shared.f32 [%r4+0], %f1;
    bar.sync 0;
    shfl.sync.bfly.b32 %r5|%p1, %r2, 1, 31, -1;
    { .param .b32 a; .param .b32 r; st.param.b32 [a], %r5; call.uni (r), twice, (a); ld.param.b32 %r6, [r]; }
    setp.ge.s32 %p1, %r2, %r1; @%p1 bra DONE;
    ld.global.b32 %r7, [table+4]; cvt.rzi.s32.f32 %r8, %f1; atom.global.add.u32 %r8, [%rd3+4], %r6;
DONE:
    ret;
}
"""
_TEXT_FILES = [
    ("mtx", "%%MatrixMarket matrix coordinate real symmetric\n% note\n3 3 2\n1 1 1.5\n3 2 -2e3\n"),
    ("mtx", "%%MatrixMarket matrix array integer skew-symmetric\n2 2\n3\n"),
    ("mtx", "%%MatrixMarket matrix coordinate pattern general\n2 3 2\n1 3\n2 1\n"),
    ("tns", "# note\n1 2 3 1.0\n2 1 1 -4\n"),
]


def damaged_text(rng, text):
    tokens = _TOKEN.findall(text)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        at = rng.choice([index for index, token in enumerate(tokens) if not token.isspace()] or [0])
        words = [token for token in tokens if token[-1:].isalnum()] or ["a"]
        new = rng.choice([_ODD_TEXTS, words, words, [""], tokens or [""]])
        tokens[at : at + (rng.random() < 0.8)] = [rng.choice(new)]
    return "".join(tokens[: rng.randrange(len(tokens))] if rng.random() < 0.05 else tokens)


def damaged_bytes(rng, data):
    at = rng.randrange(len(data))
    if rng.random() < 0.2:
        return data[:at]
    return data[:at] + rng.randbytes(rng.choice([0, 1, 1, 1, 4])) + data[at + 1 :]


def damaged_json(rng, value):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(_ODD_VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = damaged_json(rng, value[key])
    return value


# Each of these gives a function that reads one damaged input.


def notation(folder):
    lines = ["y(i) = A(i,j) * x(j) + 2.5 * x(i)", "B(j,i) += -(A(i,j) - 1e3) / exp(x(j))", "s = A(i,i)"]

    def read(rng):
        line = damaged_text(rng, rng.choice(lines))
        tilery.compile(line, target="interpreter", formats={"A": "csr"} if "A(" in line else None)

    return read


def subscripts(folder):
    a = np.ones((2, 2), np.float32)

    def read(rng):
        with tilery.Target("interpreter"):
            tilery.einsum(damaged_text(rng, rng.choice(["i j,j k->i k", "...i,i j", "i i,j k->"])), a, a)

    return read


def formats(folder):
    specs = ["csr", "d s:1,0", "ds:1,0", "bsr(2,2)", "bsr:2x2", "coo", "dense, compressed", "uq"]
    return lambda rng: sparse.asarray(np.eye(4, dtype=np.float32), damaged_text(rng, rng.choice(specs)))


def targets(folder):
    specs = ["cpu -isa=avx2 -vector_bytes=32", "cuda -arch=sm_90a -max_threads_per_block=512"]
    specs += [
        "llvm -mcpu=native",
        "hip -mcpu=gfx942",
        '{"kind": "cuda", "arch": "sm_80"}',
        "nvidia/nvidia-a100",
    ]
    fields = {"kind": "cuda", "arch": "sm_80", "max_shared_memory_per_block": 1024, "warp_size": 32}

    def read(rng):
        spec = damaged_text(rng, rng.choice(specs)) if rng.random() < 0.7 else damaged_json(rng, fields)
        target = tilery.Target(spec)
        assert tilery.Target(str(target)) == target or isinstance(spec, dict)
        return target.max_shared_memory_per_block if target.is_gpu else target.cpu

    return read


def scripts(folder):
    texts = [SCRIPT, tilery.from_source(SCRIPT).script()]

    def read(rng):
        func = tilery.from_source(damaged_text(rng, rng.choice(texts)))
        tilery.ir.assert_structural_equal(tilery.from_source(func.script()), func)

    return read


def ptx(folder):
    def run(text):
        ptxsim.run(text, "k", 1, 32, [np.ones(64, np.float32), np.int32(20)])

    run(PTX)
    return lambda rng: run(damaged_text(rng, PTX))


def tensor_files(folder):
    samples = []
    for suffix in ("npz", "npy", "mtx.gz"):
        sparse.write(folder / f"whole.{suffix}", sparse.asarray(np.eye(3, dtype=np.float32), "csr"))
        samples.append((suffix, (folder / f"whole.{suffix}").read_bytes()))

    def read(rng):
        suffix, content = rng.choice(_TEXT_FILES + samples)
        if isinstance(content, str):
            content = damaged_text(rng, content).encode(errors="surrogateescape")
        else:
            content = damaged_bytes(rng, content)
        (folder / f"damaged.{suffix}").write_bytes(content)
        sparse.read(folder / f"damaged.{suffix}")

    return read


def manifests(folder):
    export = folder / "export"
    tilery.compile(tilery.from_source(SCRIPT), target="cpu").export(export)
    whole = (export / manifest.NAME).read_text()

    def read(rng):
        fields = damaged_json(rng, json.loads(whole))
        if isinstance(fields, dict):  # As a tool would that rewrites manifests.
            fields = {**fields, "digest": manifest.digest_of(fields)}
        text = json.dumps(fields) if rng.random() < 0.8 else damaged_text(rng, whole)
        (export / manifest.NAME).write_text(text, errors="surrogateescape")
        tilery.load(export)

    return read


def gpu_programs(folder):
    from tilery.abi import CompileOptions
    from tilery.compiler.driver import compile_artifact

    artifact = compile_artifact(tilery.from_source(SCRIPT), CompileOptions(target=tilery.Target("metal")))
    header, text, parts = artifact.binary.split(b"\n", 2)

    def read(rng):
        fields = json.dumps(damaged_json(rng, json.loads(text))).encode()
        binary = b"\n".join([header, fields, parts])
        Program.of(replace(artifact, binary=binary if rng.random() < 0.7 else damaged_bytes(rng, binary)))

    return read


READERS = [notation, subscripts, formats, targets, scripts, ptx, tensor_files, manifests, gpu_programs]


def crashes(reader, folder, count):
    """The first seed and error for each place that raises anything but a TileryError."""
    found = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        read = reader(folder)
        for seed in range(count):
            try:
                read(random.Random(seed))
            except tilery.TileryError:
                pass
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                last = [frame for frame in frames if "tilery" in frame.filename or frame.name == "read"][-1]
                found.setdefault(f"{last.filename}:{last.lineno}", f"seed {seed}: {error!r:.150}")
    return found


if __name__ == "__main__":
    for each in READERS:
        if each.__name__ in (sys.argv[2:] or [each.__name__]):
            scratch = tempfile.mkdtemp()
            lines = map(" ".join, crashes(each, Path(scratch), int(sys.argv[1])).items())
            print(each.__name__, *lines, sep="\n  ", flush=True)
            shutil.rmtree(scratch)
