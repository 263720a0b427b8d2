"""What Tilery costs beyond a kernel's own work: a call, and the import."""

import numpy as np

import tilery
import tilery.language as T
from benchmarks import processes
from benchmarks.bench import BRIEF
from benchmarks.results import COST

IMPORT_ROUNDS = 5


def scale(n, block=64, out_idx=None):
    @T.prim_func
    def scale(X: T.Tensor((n,), "float32"), factor: T.float32, Y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, block), threads=64) as b:
            for i in T.Parallel(block):
                Y[b * block + i] = X[b * block + i] * factor

    return tilery.compile(scale, out_idx)


def calls(bench):
    x, y = np.ones(64, np.float32), np.zeros(64, np.float32)
    static, dynamic, eight_blocks, allocating = (
        scale(64),
        scale(T.dynamic("n")),
        scale(64, 8),
        scale(64, 64, [2]),
    )
    twos = 2 * x
    cases = {
        "static shapes": lambda: static(x, 2.0, y),
        "dynamic shapes": lambda: dynamic(x, 2.0, y),
        "eight blocks": lambda: eight_blocks(x, 2.0, y),
        "an allocated output": lambda: allocating(x, 2.0),
        "keyword arguments": lambda: static(x, factor=2.0, Y=y),
        "one array twice": lambda: (static(twos, 1.0, twos), twos)[1],
    }
    if torch := bench.optional("torch"):
        tx, ty = map(torch.from_numpy, (x, y))
        cases["PyTorch tensors"] = lambda: static(tx, 2.0, ty)
        cases["PyTorch tensors, an allocated output"] = lambda: allocating(tx, 2.0)

    def written(result):
        """Clears y, so that the next contender must write it again."""
        copy = np.asarray(y if result is None else result).copy()
        y[:] = 0
        return copy

    peers = {"`np.multiply(x, 2.0, out=y)`": lambda: np.multiply(x, 2.0, out=y)}
    for case, call in cases.items():
        bench.race(f"a call: {case}", {"": call}, peers, view=written, unit=COST, effort=BRIEF)


def imports(bench):
    if not bench.options.is_timing:
        return
    peer, *ours = statements = "import numpy", "import tilery", "import tilery, tilery.language; tilery.jit"
    rounds = [[processes.seconds(statement) for statement in statements] for _ in range(IMPORT_ROUNDS)]
    peer_seconds, *our_seconds = map(min, zip(*rounds, strict=True))
    for statement, seconds in zip(ours, our_seconds, strict=True):
        bench.record(f"`{statement}`", seconds / peer_seconds, COST, peer=f"`{peer}`",
                     seconds=seconds, peer_seconds=peer_seconds)  # fmt: skip


SECTIONS = calls, imports
