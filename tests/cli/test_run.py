import os
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tilery.cli import run as run_command

EXAMPLES = Path(__file__).parents[2] / "examples"
HEADER = "import tilery\nimport tilery.language as T\n"


@pytest.mark.parametrize("call", ["factory size=5", "eager M=3 N=4", "bare n=9", "plain"])
def test_every_style_runs_and_passes_its_check(cli, call):
    report = cli(f"run kernels.py:{call} --check")
    assert "check passed" in report
    assert "loading" not in report


def test_a_factory_reads_and_writes_files(cli):
    np.save("x.npy", np.arange(5, dtype=np.float16))
    cli("run kernels.py:factory size=5 factor=-1.5 dtype=T.float16 -i X=x.npy -o Y=y.out")
    np.testing.assert_array_equal(np.load("y.out"), np.arange(5, dtype=np.float16) * -1.5, strict=True)
    assert sorted(os.listdir()) == ["kernels.py", "x.npy", "y.out"]


def test_sizes_come_from_files_in_any_byte_and_axis_order(cli):
    x = np.arange(15).reshape(3, 5)
    np.save("x.npy", np.asfortranarray(x, ">i4"))
    report = cli("run kernels.py:eager step=10 -i X=x.npy -o Y=y.npy --json")
    assert (report["assumed"], report["results"]) == ({}, {"Y": {"dtype": "int32", "shape": [3, 5]}})
    assert np.load("y.npy").tolist() == (x + 10).tolist()


def test_in_place_results_are_those_of_one_call(cli):
    np.save("x.npy", np.array([1, 2, 3, 4], np.float32))
    cli("run kernels.py:bare -i X=x.npy -o X=x.npy -o Sum=sum.npy --check --bench")
    assert (np.load("x.npy").tolist(), np.load("sum.npy").tolist()) == ([2, 3, 4, 4], [6])


@pytest.mark.parametrize("stored_as", [np.float32, ml_dtypes.bfloat16])
def test_bfloat16_travels_as_float32_or_raw(cli, stored_as):
    np.save("x.npy", np.array([1.5, -3], stored_as))
    cli("run kernels.py:factory size=2 dtype=bfloat16 -i X=x.npy -o Y=y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), np.array([3, -6], np.float32), strict=True)


def test_what_is_assumed_is_said(cli):
    assert "assuming N=256 step=1" in cli("run kernels.py:eager M=2")


def test_a_seed_fixes_the_made_up_inputs(cli):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        cli(f"run kernels.py:factory size=9 --seed {seed} -o Y={name} --target interpreter")
    assert Path("a").read_bytes() == Path("b").read_bytes() != Path("c").read_bytes()


def test_bench_gives_flops_for_a_gemm_and_bytes_otherwise(cli):
    bench = cli("run kernels.py:plain size=64 --bench --json")["bench"]
    assert (bench["flops"], bench["bytes"]) == (2 * 64**3, 2 * 4 * 64**2)
    assert bench["gflops"] == pytest.approx(bench["flops"] / bench["time_ms"] / 1e6)
    assert " GB/s" in cli("run kernels.py:factory size=5 --bench")


def test_a_wrong_result_fails_the_check_and_saves_nothing(cli, monkeypatch):
    call = run_command._call

    def miscompiled(kernel, inputs, **options):
        results = call(kernel, inputs, **options)
        if kernel.target == "cpu":
            results["Y"][3] *= 1.01
        return results

    monkeypatch.setattr(run_command, "_call", miscompiled)
    Path("y.npy").write_text("old")
    assert "first at [3]" in cli("run kernels.py:factory size=5 --check -o Y=y.npy", status=1)
    assert Path("y.npy").read_text() == "old"


def test_the_check_reports_a_race_at_its_line(cli):
    Path("race.py").write_text(f"""{HEADER}
@T.prim_func
def race(A: T.Tensor(8, "float32"), B: T.Tensor(1, "float32")):
    with T.Kernel(8, threads=1) as b:
        B[0] = A[b]
""")
    error = cli("run race.py --check --json", status=1)["error"]
    assert (error["type"], error["file"], error["line"]) == ("KernelError", "race.py", 7)


def test_tuned_values_are_passed_by_hand_and_the_target_is_overridden(cli):
    Path("tuned.py").write_text(f"""{HEADER}
@tilery.autotune(configs=[{{"block": 2}}, {{"block": 4}}])
@tilery.jit(out_idx=[0], target="cuda")
def fill(size, block=2):
    @T.prim_func
    def kernel(A: T.Tensor(size, "int32")):
        with T.Kernel(1):
            T.fill(A, block)
    return kernel
""")
    cli("run tuned.py size=2 block=7 --target cpu -o A=a.npy")
    assert np.load("a.npy").tolist() == [7, 7]
    assert "cuda" in cli("run tuned.py size=2 block=7", status=1)


def test_strided_parameters_get_their_strides(cli):
    Path("strided.py").write_text(f"""{HEADER}
@tilery.jit
def copy(A, B):
    M, N, S = T.const("M, N, S")
    A: T.StridedTensor((M, N), (1, S), "int32")
    B: T.StridedTensor((M, N), (T.dynamic("row"), 2), "int32")
    with T.Kernel(1):
        T.copy(A, B)
""")
    np.save("a.npy", np.arange(6, dtype=np.int32).reshape(2, 3))
    for values in ("", "S=5 row=100"):
        cli(f"run strided.py {values} -i A=a.npy -o B=b.npy --check")
        assert np.load("b.npy").tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    "line, message",
    [
        ("absent.py", "cannot read absent.py"),
        (".", "cannot read ."),
        ("kernels.py", "several kernels: factory, eager, bare, plain"),
        ("kernels.py:eagre", "did you mean eager?"),
        ("kernels.py:T", "not a kernel"),
        ("kernels.py:factory", "needs a value for size"),
        ("kernels.py:factory size=4 factr=2", "did you mean factor?"),
        ("kernels.py:factory size=4 factor=big", "factor must be a number"),
        ("kernels.py:factory size=4 size=5", "given twice"),
        ("kernels.py:factory size 4", "NAME=VALUE"),
        ("kernels.py:factory size=4 X=x.npy", "-i X=FILE"),
        ("kernels.py:factory size=4 --target gpu", "unknown target"),
        ("kernels.py:factory size=4 -o Z=z.npy", "no tensor named Z"),
        ("kernels.py:factory size=4 -o Y=absent/y.npy", "no directory absent"),
        ("kernels.py:factory size=4 -o Y=.", "is a directory"),
        ("kernels.py:factory size=4 -i Z=x.npy", "no tensor named Z"),
        ("kernels.py:factory size=4 -i Y=x.npy", "is an output"),
        ("kernels.py:factory size=5 -i X=x.npy", "shape (5,), but x.npy has (4,)"),
        ("kernels.py:factory size=4 dtype=float64 -i X=x.npy", "must be float64, but x.npy holds float32"),
        ("kernels.py:eager -i X=x.npy", "2 axes"),
        ("kernels.py:eager M=-1", "M must be a whole number"),
        ("kernels.py:eager step=1.5", "step must be an integer"),
        ("kernels.py:bare n=7 -i X=x.npy", "shape (8,)"),
        ("kernels.py:bare -o X=same -o Sum=./same", "one file"),
        ("kernels.py:bare --frobnicate", "--frobnicate"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(cli, line, message):
    np.save("x.npy", np.zeros(4, np.float32))
    assert message in cli(f"run {line}", status=2)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda good: b"", "empty"),
        (lambda good: b"1,2,3,4\n", "not a .npy file"),
        (lambda good: b"PK\3\4" + good, "archive"),
        (lambda good: good[:20], "damaged"),
        (lambda good: good[:-3], "damaged"),
        (lambda good: good + good, "more data"),
        (lambda good: good.replace(b"(4,)", b"(4,("), "damaged"),
        (lambda good: good.replace(b"'<f4'", b"'|O' "), "no plain array"),
        (lambda good: good.replace(b"(4,), }" + b" " * 15, b"(4000000000000000,), }"), "damaged"),
    ],
)
def test_a_bad_input_file_is_named(cli, damage, message):
    np.save("x.npy", np.zeros(4, np.float32))
    Path("x.npy").write_bytes(damage(Path("x.npy").read_bytes()))
    error = cli("run kernels.py:bare -i X=x.npy", status=2)
    assert "x.npy" in error
    assert message in error


@pytest.mark.parametrize(
    "source, message",
    [
        ("def f(:\n", "bad.py:3: SyntaxError"),
        ("x = 1 / 0\n", "bad.py:3: ZeroDivisionError"),
        ("import sys\nsys.exit(0)\n", "bad.py:4: SystemExit"),
        ("import tvm.not_there\n", "import from tilery instead"),
        ("@tilery.jit\ndef f():\n    with T.Kernel(1):\n        T.claer(0)\n", "bad.py:6"),
        ("def f():\n    assert 0, 'no'\n    @T.prim_func\n    def g(): pass\n    return g\n", "bad.py:4"),
    ],
)
def test_a_mistake_in_the_file_gives_its_line(cli, source, message):
    Path("bad.py").write_text(HEADER + source)
    assert message in cli("run bad.py", status=1)


def test_sizes_beyond_any_memory_give_a_message(cli):
    assert "out of memory" in cli("run kernels.py:eager M=2000000000 N=2000000000 -t interpreter", status=1)


def test_the_file_may_import_its_neighbours_and_be_saved_on_windows(cli):
    Path("a:b").mkdir()
    Path("a:b/neighbour_of_user_file.py").write_text("SIZE = 3")
    source = Path("kernels.py").read_text().replace("size=32", "size=SIZE")
    Path("a:b/plain.py").write_text(
        f"from neighbour_of_user_file import SIZE\n{source}", "utf-8-sig", newline="\r\n"
    )
    assert "C: float32 [3, 3]" in cli("run a:b/plain.py")


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.stem)
def test_each_example_runs_with_its_defaults_and_as_a_script(cli, file):
    kernel = ":layer_norm" if file.stem == "norm" else ""
    assert cli(f"run {shlex.quote(str(file))}{kernel} --json")["ok"]
    done = subprocess.run([sys.executable, file], capture_output=True, text=True, timeout=120)
    assert "NumPy" in done.stdout, done.stderr


def test_python_dash_m_is_the_same_command_and_leaves_pytorch_alone(cli):
    command = [sys.executable, "-X", "importtime", "-m", "tilery", "run", "kernels.py:plain", "--check"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "check passed" in done.stdout) == (0, True)
    assert "torch" not in [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]
