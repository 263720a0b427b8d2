"""An export under TVM FFI, and in a C program."""

import importlib.util
import shutil
import subprocess
import sys
import textwrap

import pytest

import tilery
from support import programs
from support.toolchains import require
from tilery.drivers.c_compiler import find_c_compiler
from tilery.drivers.processor import host_arch

TVM_FFI_USER = """
    import sys
    sys.modules["tilery"] = sys.modules["torch"] = None
    import numpy as np, pytest, tvm_ffi

    matmul, mixed, scale = map(tvm_ffi.load_module, sys.argv[1:])
    a, b, c = (np.ones(shape, np.float32) for shape in [(70, 33), (33, 40), (70, 40)])
    matmul.matmul(a, b, c)
    assert (c == 33).all() and np.from_dlpack(matmul(a, b)).tolist() == c.tolist()
    assert np.from_dlpack(matmul(a[:0], b)).shape == (0, 40)
    assert np.from_dlpack(scale.scale(a[0, :8])).tolist() == [2] * 8

    x = np.float32([1, 2])
    for half in (0.1, -0.0, 1, 6e-8, 2e-8, 65519.0, 65520.0, 1e300, 2049.0, 2051.0, -np.inf):
        halves, shifted = map(np.from_dlpack, mixed.mixed(x, half, -3))
        with np.errstate(over="ignore"):
            assert halves.tobytes() == np.float16(half).tobytes() and shifted.tolist() == [-3, -2, -1]

    for function, arguments, error, message in [
        (matmul, (a,), TypeError, "got 1 arguments, but takes 2, or 3"),
        (matmul, (a, None, c), TypeError, "B must be a tensor"),
        (matmul, (a, b.astype(np.float64), c), ValueError, "B must be a contiguous tensor of dtype float32"),
        (matmul, (a, b, c[:5]), ValueError, r"C must be contiguous, with shape .70, 40."),
        (matmul, (a, b, c[0]), ValueError, "C must be .* of rank 2"),
        (matmul, (c.reshape(-1)[: 70 * 33].reshape(70, 33), b, c), ValueError, "must not overlap"),
        (mixed, (x, 1.0, 128), TypeError, "small must be a number that fits"),
        (mixed, (x, "one", 1), TypeError, "half must be a number"),
        (mixed, (x, 1.0, 13), RuntimeError, "conftest.py:[0-9]+: assertion failed: unlucky"),
    ]:
        with pytest.raises(error, match=message):
            function(*arguments)
"""

C_USER = r"""
    #include <stdio.h>
    #include "axpy.h"
    #include "matmul.h"
    #include "mixed.h"

    static float a[70 * 33], b[33 * 40], c[70 * 40];
    static void *allocate(void *memory, int32_t position, const DLTensor *wanted) {
      return position == 2 && wanted->shape[0] == 70 ? memory : NULL;
    }

    int main(void) {
      for (int i = 0; i < 70 * 33; i++) a[i] = 1;
      for (int i = 0; i < 33 * 40; i++) b[i] = 2;
      tilery_matmul_set_threads(3);
      if (tilery_matmul(a, b, c, 70) || tilery_axpy(2, a, 1, c)) return 1;
      printf("%g %g\n", c[0], c[70 * 40 - 1]);

      int64_t shapes[][2] = {{70, 33}, {33, 40}};
      DLTensor A = {a, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shapes[0], NULL, 0}, B = A;
      B.data = b, B.shape = shapes[1];
      if (tilery_matmul_call((void *[]){&A, &B}, allocate, c)) return 2;
      printf("%g\n", c[0]);
      if (tilery_matmul_dl(&A, &B, &B) != TILERY_BAD_ARGUMENT) return 3;
      if (tilery_matmul(a, b, c, -1) != TILERY_BAD_ARGUMENT) return 4;
      if (tilery_matmul(NULL, b, c, 70) != TILERY_BAD_ARGUMENT) return 5;
      puts(tilery_matmul_error());
      uint16_t half;
      return tilery_mixed(a, c, 0, 13, &half, 4) != TILERY_ASSERTION_FAILED;
    }
"""

# Stands in for TVM FFI too, since Python is slow under an emulator.
OLD_PROCESSOR_USER = r"""
    #include <stdio.h>
    #include "scale.h"

    int __tvm_ffi_scale(void *, const void *, int32_t, void *);
    void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *text) { printf("%s: %s\n", kind, text); }

    int main(void) {
      float x[8] = {0}, y[8];
      if (tilery_scale(x, y) != TILERY_UNSUPPORTED_CPU) return 1;
      puts(tilery_scale_error());
      DLTensor X = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, (int64_t[]){8}, NULL, 0};
      struct { int64_t type; void *value; } argument = {7, &X}, result;
      return __tvm_ffi_scale(NULL, &argument, 1, &result) != -1;
    }
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, (done.returncode, done.stderr)
    return done.stdout.splitlines()


def build_program(path, source, folders):
    compiler = find_c_compiler()
    flags = [flag for at in folders for flag in (f"-I{at}", f"-L{at}", f"-Wl,-rpath,{at}", f"-l{at.name}")]
    strict = [
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-pedantic",
        "-Werror",
        "-rdynamic",
        *compiler.feature_flags(()),
    ]
    path.write_bytes(compiler.build({"main.c": textwrap.dedent(source)}, [*strict, "main.c", *flags]))
    path.chmod(0o700)
    return path


def test_tvm_ffi_runs_it_and_raises_on_bad_arguments(exports, tmp_path):
    require(importlib.util.find_spec("tvm_ffi") is not None, "the package apache-tvm-ffi")
    tilery.compile(programs.scale(), [1], target="cpu").export_library(tmp_path / "alone.so")
    libraries = [exports / "matmul/libmatmul.so", exports / "mixed/libmixed.so", tmp_path / "alone.so"]
    run(sys.executable, "-c", textwrap.dedent(TVM_FFI_USER), *libraries)


def test_a_c_program_links_several_exports(exports, tmp_path):
    lines = run(build_program(tmp_path / "main", C_USER, sorted(exports.iterdir())))
    expectation = "matmul: A must be a contiguous tensor of dtype float32 and shape (m, 33)"
    assert lines == ["69 66", "66", expectation]


@pytest.mark.skipif((sys.platform, host_arch()) != ("linux", "x86_64"), reason="emulates an older x86")
def test_a_processor_that_lacks_the_instructions_is_refused(tmp_path):
    require(shutil.which("qemu-x86_64") is not None, "qemu-x86_64")
    folder = tilery.compile(programs.scale(), [1], target="cpu -isa=avx2").export(tmp_path / "scale")
    program = build_program(tmp_path / "main", OLD_PROCESSOR_USER, [folder])
    message = "scale: it was compiled for avx2, fma, f16c, which this processor lacks"
    assert run("qemu-x86_64", "-cpu", "Nehalem", program) == [message, f"RuntimeError: {message}"]
