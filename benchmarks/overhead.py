"""What Tilery costs beyond a kernel's own work: a call, the import, a cold compile and a cache hit.

Run: python benchmarks/overhead.py [calls] [imports] [compiles]
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

import tilery
import tilery.language as T

EXAMPLES = Path(__file__).parent.parent / "examples"
ROUNDS = 5


def scale(n, block=64):
    @T.prim_func
    def scale(X: T.Tensor((n,), "float32"), factor: T.float32, Y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, block), threads=64) as b:
            for i in T.Parallel(block):
                Y[b * block + i] = X[b * block + i] * factor

    return scale


def calls():
    x, y = np.ones(64, np.float32), np.ones(64, np.float32)
    names = {
        "np": np,
        "x": x,
        "y": y,
        "static": tilery.compile(scale(64), target="cpu"),
        "dynamic": tilery.compile(scale(T.dynamic("n")), target="cpu"),
        "eight_blocks": tilery.compile(scale(64, block=8), target="cpu"),
        "allocating": tilery.compile(scale(64), [2], target="cpu"),
    }
    cases = {
        "NumPy": "np.multiply(x, 2.0, out=y)",
        "static shapes": "static(x, 2.0, y)",
        "dynamic shapes": "dynamic(x, 2.0, y)",
        "eight blocks": "eight_blocks(x, 2.0, y)",
        "allocated output": "allocating(x, 2.0)",
        "keyword arguments": "static(x, factor=2.0, Y=y)",
        "one array twice": "static(y, 1.0, y)",
    }
    if importlib.util.find_spec("torch"):
        import torch

        names |= {"tx": torch.ones(64), "ty": torch.ones(64)}
        cases |= {
            "PyTorch tensors": "static(tx, 2.0, ty)",
            "PyTorch, allocated output": "allocating(tx, 2.0)",
        }
    count = 20_000
    best = dict.fromkeys(cases, np.inf)
    for _ in range(2 * ROUNDS):  # in turn, so that all see the same machine
        for case, statement in cases.items():
            best[case] = min(best[case], timeit.timeit(statement, number=count, globals=names) / count)
    print(f"A call, in multiples of {cases['NumPy']} ({best['NumPy'] * 1e6:.2f} us)")
    for case in list(cases)[1:]:
        print(f"  {case:48}{best[case] / best['NumPy']:6.2f}")


def seconds_in_new_process(statement, setup="", **environment):
    code = (
        f"import time\n{setup}\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    )
    command = [sys.executable, "-c", code]
    return float(subprocess.check_output(command, cwd=EXAMPLES, env=os.environ | environment))


def imports():
    def best(statement):
        return min(seconds_in_new_process(statement) for _ in range(ROUNDS))

    numpy = best("import numpy")
    print(f"An import, in multiples of `import numpy` ({numpy * 1e3:.0f} ms)")
    for statement in ("import tilery", "import tilery, tilery.language; tilery.jit"):
        print(f"  {statement:48}{best(statement) / numpy:6.2f}")


def compiles():
    print("The first kernel of a new process, in seconds, and a cache hit's share of a cold compile")
    print(f"  {'':32}{'empty cache':>12}{'cold':>8}{'hit':>8}{'share':>8}")
    for name in ("matmul", "attention"):
        setup = f"import tilery\nfrom {name} import {name}"
        cases = {
            f"{name}, tracing included": (f"{name}()", setup),
            f"{name}, already traced": (
                f"tilery.compile(func, **{name}.options)",
                f"{setup}\nfunc = {name}.get_tir()",
            ),
        }
        with tempfile.TemporaryDirectory() as cache:
            environment = {"TILERY_CACHE_DIR": cache, "TILERY_TARGET": "cpu"}
            for case, code in cases.items():
                # With an empty cache, the runtime library is built too.
                shutil.rmtree(Path(cache, "runtime"), ignore_errors=True)
                colds, hits = [], []
                for _ in range(3):
                    shutil.rmtree(Path(cache, "kernels"), ignore_errors=True)
                    for times in (colds, hits):
                        times.append(seconds_in_new_process(*code, **environment))
                cold, hit = min(colds[1:]), min(hits)
                print(f"  {case:32}{colds[0]:12.3f}{cold:8.3f}{hit:8.3f}{hit / cold:8.3f}", flush=True)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (calls, imports, compiles)}
    if not set(sys.argv[1:]) <= sections.keys():
        sys.exit(__doc__)
    for chosen in sys.argv[1:] or sections:
        sections[chosen]()
