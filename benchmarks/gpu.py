"""The matmul and attention of examples/ in float16, against Triton's with the same tile.

With a CUDA device it times them, beside cuBLAS and PyTorch's attention. That part has never been run.
Without one, or with `simulate`, it counts the instructions that each executes in the PTX simulator.

Run: python benchmarks/gpu.py [simulate]
"""

import re
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from triton.testing import do_bench

import tilery

sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import attention as attention_example
import matmul as matmul_example
import triton_peers

ARCHS = ("sm_80", "sm_90a")
NOTABLE_OPCODES = ("HMMA", "LDSM", "LDGSTS", "HGMMA", "UTMALDG")


class Case(NamedTuple):
    name: str
    shapes: list  # of the inputs, then of the result
    build: object  # gives our kernel, for the enclosing target
    peer: triton_peers.Peer
    reference: object  # of NumPy arrays


def matmul(m, n, k, tile, **launch):
    return Case(
        f"matmul {m}x{n}x{k}, tile {'x'.join(map(str, tile))}",
        [(m, k), (k, n), (m, n)],
        partial(matmul_example.matmul, m, n, k, *tile, dtype="float16", **launch),
        triton_peers.matmul(m, n, k, *tile, **launch),
        lambda a, b: a.astype(np.float64) @ b.astype(np.float64),
    )


def attention(heads, length, dim, causal, tile, **launch):
    sizes = (1, heads, length, dim)
    return Case(
        f"{'causal ' * causal}attention {heads}x{length}x{dim}, tile {'x'.join(map(str, tile))}",
        [sizes] * 4,
        partial(attention_example.attention, *sizes, causal, *tile, dtype="float16", **launch),
        triton_peers.attention(*sizes, causal, *tile, **launch),
        partial(attention_example.reference, causal=causal),
    )


def assert_close(name, result, expected):
    error, scale = float(abs(result - expected).max()), float(abs(expected).max())
    assert error <= 4e-3 * scale, f"{name} is wrong by {error}"


def arrays_of(case):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(np.float16) for shape in case.shapes]


def simulate_ours(case, arch):
    """The kernel, once it has given the right answer."""
    *inputs, _ = arrays_of(case)
    with tilery.Target(f"cuda-sim -arch={arch}"):
        kernel = case.build()
    assert_close(case.name, kernel(*inputs), case.reference(*inputs))
    return kernel


def simulate_triton(case, arch):
    """The report, once it has given the right answer."""
    *inputs, result = arrays_of(case)
    report = case.peer.simulate(arch, *inputs, result)
    assert_close(f"Triton's {case.name}", result, case.reference(*inputs))
    return report


def report_counts():
    cases = [
        *(matmul(128, 128, k, (128, 128, depth)) for depth in (32, 64) for k in (256, 2048)),
        *(attention(1, 512, 64, causal, (64, 64)) for causal in (False, True)),
        attention(1, 512, 128, False, (64, 64)),
        attention(1, 512, 64, False, (128, 64)),
    ]
    for arch in ARCHS:
        print(f"{arch}, simulated: our warp instructions over Triton's")
        for case in cases:
            kernel, theirs = simulate_ours(case, arch), simulate_triton(case, arch)
            ours = kernel.last_report
            counts, sass = (ours.instructions.total(), theirs.instructions.total()), kernel.get_sass()
            print(
                f"  {case.name:42}{counts[0] / counts[1]:5.2f} ({counts[0]} to {counts[1]}), "
                f"{ours.bank_conflicts} bank conflicts, {kernel.resources.registers} registers, "
                f"{kernel.resources.spill_bytes} bytes spilled,",
                *(opcode for opcode in NOTABLE_OPCODES if re.search(rf"\b{opcode}\b", sass)),
                flush=True,
            )


def timed_cases(torch):
    """Each with the name of a library, and its function."""
    sdpa = torch.nn.functional.scaled_dot_product_attention
    has_room = torch.cuda.get_device_capability() == (9, 0)  # for the stages of large tiles
    cases = [matmul(4096, 4096, 4096, (128, 128, depth)) for depth in (32, 64)]
    tiles = [(64, (64, 64), 128), (128, (64, 64), 128)]
    if has_room:
        cases.append(matmul(4096, 4096, 4096, (128, 256, 64), threads=256, stages=4))
        tiles.append((128, (128, 128), 256))
    return [
        *((case, "cuBLAS", torch.matmul) for case in cases),
        *(
            (
                attention(32, 4096, dim, causal, tile, threads=threads),
                "PyTorch",
                partial(sdpa, is_causal=causal),
            )
            for dim, tile, threads in tiles
            for causal in (False, True)
        ),
    ]


def report_times(torch):
    print(f"{torch.cuda.get_device_name()}: the peer's time over ours")
    torch.manual_seed(0)
    for case, library_name, library in timed_cases(torch):
        *inputs, result = (torch.randn(shape, dtype=torch.float16, device="cuda") for shape in case.shapes)
        with tilery.Target("cuda"):
            kernel = case.build()
        contenders = {
            "Tilery": partial(kernel, *inputs),
            "Triton": partial(case.peer.run, *inputs, result),
            library_name: partial(library, *inputs),
        }
        expected = library(*inputs).float()
        for name, function in contenders.items():
            assert_close(f"{name}'s {case.name}", function().float(), expected)
        # One timer serves all three, and they take turns, since the clock of a busy GPU drifts.
        timer = partial(do_bench, warmup=10, rep=50, return_mode="median")
        rounds = [{name: timer(function) for name, function in contenders.items()} for _ in range(3)]
        best = {name: min(times[name] for times in rounds) for name in contenders}
        ours = best.pop("Tilery")
        ratios = ", ".join(f"{time / ours:.2f} of {name}" for name, time in best.items())
        print(f"  {case.name:46}{ours:8.3f} ms, {ratios}", flush=True)


def main():
    try:
        import torch
    except ImportError:
        torch = None
    if "simulate" in sys.argv[1:] or torch is None or not torch.cuda.is_available():
        report_counts()
    else:
        report_times(torch)


if __name__ == "__main__":
    main()
