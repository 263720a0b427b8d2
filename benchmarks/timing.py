"""Timing that is fair to libraries with thread pools of their own, on a machine that may be noisy."""

import statistics
import time

ROUNDS = 5
ROUND_SECONDS = 0.1
# Long enough for the last contender's idle threads to stop spinning.
SETTLE_SECONDS = 0.08

clock = time.perf_counter


def race(contenders):
    """Seconds per call of each function: they take turns, and each keeps its best round's median."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(ROUNDS):
        for name, function in contenders.items():
            time.sleep(SETTLE_SECONDS)
            function()
            times = []
            while sum(times) < ROUND_SECONDS or len(times) < 2:
                start = clock()
                function()
                times.append(clock() - start)
            best[name] = min(best[name], statistics.median(times))
    return best


def report(work, ours, peer, peer_name, flops=None):
    rate = f"{flops / ours / 1e9:7.1f} GFLOP/s" if flops else ""
    print(f"{work:52}{peer / ours:6.2f} of {peer_name:9}{ours * 1e3:9.3f} ms {rate}", flush=True)
