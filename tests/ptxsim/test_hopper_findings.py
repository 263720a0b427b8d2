"""Each misuse of mbarriers, clusters, bulk copies and wgmma is found, and its repair passes."""

import numpy as np
import pytest

from tilery.ptxsim import SimulationError

PRELUDE = r"""
__shared__ __align__(1024) int s[1024], d[1024];
__shared__ unsigned long long bar[4];
#define S(p) ((unsigned)__cvta_generic_to_shared(p))
#define PTX(...) asm volatile(__VA_ARGS__ : "memory");
#define SYNC __syncthreads();
#define CLUSTER PTX("barrier.cluster.arrive; barrier.cluster.wait;" ::)
#define RELAXED PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::)
#define PROXY PTX("fence.proxy.async;" ::)
#define INIT(i, n) if (!t) PTX("mbarrier.init.shared.b64 [%0], %1;" :: "r"(S(bar + i)), "r"(n))
#define ARRIVE(i) PTX("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(S(bar + i)))
#define EXPECT(i, n) PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(S(bar + i)), "r"(n))
#define WAIT(i, parity) PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;" \
    "@!p bra again; }" :: "r"(S(bar + i)), "r"(parity))
#define BULK(spaces) "cp.async.bulk." spaces ".mbarrier::complete_tx::bytes"
#define LOAD(to, from, n, i) PTX(BULK("shared::cluster.global") " [%0], [%1], %2, [%3];" \
    :: "r"(S(to)), "l"(from), "r"(n), "r"(S(bar + i)))
#define MULTICAST(mask) PTX(BULK("shared::cluster.global") ".multicast::cluster [%0], [%1], 512, [%2], %3;" \
    :: "r"(S(d)), "l"(x), "r"(S(bar)), "h"((short)(mask)))
#define SEND(rank, other) PTX(BULK("shared::cluster.shared::cta") " [%0], [%1], 512, [%2];" \
    :: "r"(S(at(d, rank))), "r"(S(s)), "r"(S(at(bar, other))))
#define STORE PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 512; cp.async.bulk.commit_group;" \
    :: "l"(y), "r"(S(s)))
#define STORED(how) PTX("cp.async.bulk.wait_group" how " 0;" ::)
#define WG(text) PTX("wgmma." text ";" ::)
#define FENCE WG("fence.sync.aligned")
#define COMMIT WG("commit_group.sync.aligned")
#define DONE(n) PTX("wgmma.wait_group.sync.aligned " #n ";" : "+r"(c0), "+r"(c1), "+r"(c2), "+r"(c3) :)
#define MMA PTX("wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%0, %1, %2, %3}, %4, %4, 1;" \
    : "+r"(c0), "+r"(c1), "+r"(c2), "+r"(c3) : "l"(S(s) >> 4 | 8ull << 16 | 16ull << 32))
#define ONES for (int i = 0; i < 4; i++) s[4 * t + i] = 0x01010101;
int c0 = 0, c1 = 0, c2 = 0, c3 = 0;
auto at = [](auto *p, int rank) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(p) : "r"(rank));
    return p;
};
y += 128 * b;
"""
T = np.arange(128)
OTHER, TWICE, DOT = np.concatenate([T + 128, T]), np.tile(T, 2), np.full(128, 32)
LOADED = "INIT(0, 1) SYNC if (!t) {{ EXPECT(0, {}) {} }} {} y[t] = d[t];"
EXCHANGE = (
    "INIT(0, 1) s[t] = x[128 * b + t]; {} CLUSTER if (!t) {{ EXPECT(0, 512) {} }} WAIT(0, 0) y[t] = d[t];"
)
# A warp fills two stages in turn, and the other three add up what comes.
PIPELINE = """
    INIT(0, 1) INIT(1, 1) INIT(2, {count}) INIT(3, {count}) SYNC
    #pragma unroll 1
    for (int k = 0; k < 6; k++) {{
        int i = k & 1, round = k >> 1 & 1;
        if (!t) {{ {empty} EXPECT(i, 512) LOAD(d + 128 * i, x + 128 * k, 512, i) }}
        if (t >= 32) {{ WAIT(i, {parity}) c0 += d[128 * i + t]; ARRIVE(2 + i) }}
    }}
    y[t] = c0;
"""
SUMS = (6 * T + 128 * 15) * (T >= 32)


def pipeline(count=96, empty="WAIT(2 + i, round ^ 1)", parity="round"):
    return PIPELINE.format(count=count, empty=empty, parity=parity)


# The finding and a part of its text, a kernel with `$` for its weak spot, the right and the wrong filling,
# and the right `y`, whose length gives the size of the cluster.
CASES = {
    "too many bytes expected": (
        "deadlock", "threads 0-127: waiting for phase 0 .* has 16 bytes pending",
        LOADED.format("$", "LOAD(d, x, 512, 0)", "WAIT(0, 0)"), "512", "528", T,
    ),
    "the bytes of one copy of two": (
        "deadlock", "256 bytes more than it expects",
        LOADED.format("$", "LOAD(d, x, 256, 0) LOAD(d + 64, x + 64, 256, 0)", "WAIT(0, 0)"), "512", "256", T,
    ),
    "no wait for a load": (
        "race", "bulk copy", LOADED.format(512, "LOAD(d, x, 512, 0)", "$"), "WAIT(0, 0)", "SYNC", T,
    ),
    "a parity that passes at once": (
        "deadlock", "no wait has seen phase 0 end",
        LOADED.format(512, "LOAD(d, x, 512, 0)", "SYNC WAIT(0, $)"), "0", "1", T,
    ),
    "a size in elements": (
        "misaligned", "not a multiple of 16", LOADED.format(512, "LOAD(d, x, $, 0)", "WAIT(0, 0)"), "512",
        "2", T,
    ),
    "a producer's parity": (
        "deadlock", "thread 0: waiting for phase 0", pipeline(empty="WAIT(2 + i, round ^ $)"), "1", "0", SUMS,
    ),
    "a parity that never flips": ("deadlock", "32-127: waiting", pipeline(parity="$"), "round", "0", SUMS),
    "a consumer's parity": ("deadlock", "32-127: waiting", pipeline(parity="round ^ $"), "0", "1", SUMS),
    "too high a count": (
        "deadlock", "32 of its 128 arrivals pending", pipeline(count="$"), "96", "128", SUMS,
    ),
    "too low a count": ("deadlock", "96 arrivals by threads 32-127", pipeline(count="$"), "96", "3", SUMS),
    "a stage refilled too soon": (
        "race|deadlock", "", pipeline(empty="if (k > 1) WAIT($, round ^ 1)"), "2 + i", "i", SUMS,
    ),
    "no init": (
        "uninitialized", "is not initialized", "$ SYNC ARRIVE(0) WAIT(0, 0) y[t] = t;", "INIT(0, 128)", "", T,
    ),
    "no barrier after init": (
        "uninitialized", "initialized", "INIT(0, 128) $ ARRIVE(0) WAIT(0, 0) y[t] = t;", "SYNC",
        "__syncwarp();", T,
    ),
    "a store over a barrier": (
        "uninitialized", "overwritten", "INIT(0, 128) if (!t) bar[$] = 0; SYNC ARRIVE(0) y[t] = t;", "1", "0",
        T,
    ),
    "a write after the arrival": (
        "race", "nothing orders", "INIT(0, 128) SYNC $ WAIT(0, 0) y[t] = s[127 - t];", "s[t] = t; ARRIVE(0)",
        "ARRIVE(0) s[t] = t;", 127 - T,
    ),
    "a relaxed arrival": (
        "race", "nothing orders",
        'INIT(0, 128) SYNC s[t] = t; $ PTX("mbarrier.arrive.relaxed.cta.shared.b64 _, [%0];" :: "r"(S(bar)))'
        "WAIT(0, 0) y[t] = s[127 - t];",
        "__threadfence_block();", "", 127 - T,
    ),
    "cp.async that reports to a barrier": (
        "race", "cp.async",
        'INIT(0, 128) SYNC PTX("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(S(s + t)), "l"(x + t))'
        'PTX("$" :: "r"(S(bar))) WAIT(0, 0) y[t] = s[127 - t];',
        "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "mbarrier.arrive.shared.b64 _, [%0];", 127 - T,
    ),
    "a store with no proxy fence": (
        "race", "no proxy fence", 's[t] = t; $ SYNC if (!t) { STORE STORED("") }', "PROXY", "", T,
    ),
    "a proxy fence before the write": (
        "race", "no proxy fence", '$ if (!t) { STORE STORED("") }', "s[t] = t; SYNC PROXY",
        "PROXY s[t] = t; SYNC", T,
    ),
    "one thread's proxy fence before the barrier": (
        "race", "no proxy fence", 's[t] = t; if ($) PROXY SYNC if (!t) { STORE STORED("") }', "1", "!t", T,
    ),
    "a proxy fence for global memory": (
        "race", "no proxy fence",
        's[t] = t; PTX("fence.proxy.async.$;" ::) SYNC if (!t) { STORE STORED("") }', "shared::cta", "global",
        T,
    ),
    "a source reused too soon": (
        "race", "bulk copy", 's[t] = t; PROXY SYNC if (!t) { STORE $ } SYNC s[t] = 0; STORED("")',
        'STORED(".read")', "", T,
    ),
    "a store that has only been read": (
        "race", "bulk copy", 's[t] = t; PROXY SYNC if (!t) { STORE STORED("$") x[0] = y[1]; }', "", ".read",
        T,
    ),
    "an exit during a store": (
        "race", "exits while", "s[t] = t; PROXY SYNC if (!t) { STORE $ }", 'STORED(".read")', "", T,
    ),
    "a store of what was never written": (
        "uninitialized", "copies", 'if (t < $) s[t] = t; PROXY SYNC if (!t) { STORE STORED("") }', "128",
        "127", T,
    ),
    "a remote load": (
        "race", "in block", "s[t] = x[128 * b + t]; $ y[t] = at(s, 1 - b)[t]; CLUSTER", "CLUSTER", "RELAXED",
        OTHER,
    ),
    "a remote store": (
        "race", "", "CLUSTER at(s, 1 - b)[t] = x[128 * b + t]; $ y[t] = s[t]; CLUSTER", "CLUSTER", "SYNC",
        OTHER,
    ),
    "remote atomics": (
        "race", "", "s[t] = 0; CLUSTER atomicAdd(at(s, 0) + t, t); $ y[t] = at(s, 0)[t]; CLUSTER", "CLUSTER",
        "SYNC", np.tile(4 * T, 4),
    ),
    "a rank outside": (
        "out_of_bounds", "rank 2, outside its cluster of 2",
        "s[t] = x[128 * b + t]; CLUSTER y[t] = at(s, (b + 1) % $)[t]; CLUSTER", "2", "3", OTHER,
    ),
    "a block that has exited": (
        "out_of_bounds", "exited", "s[t] = t; CLUSTER y[t] = at(s, 0)[t]; $", "RELAXED", "", TWICE,
    ),
    "a block that may have exited": (
        "out_of_bounds", "exited", "s[t] = t; CLUSTER y[t] = at(s, 1)[t]; $", "CLUSTER", "", TWICE,
    ),
    "a cluster barrier that one block skips": (
        "deadlock", "cluster's barrier for threads 0-127 of block 1",
        "INIT(0, 1) SYNC if (b) WAIT(0, $) CLUSTER y[t] = t;", "1", "0", TWICE,
    ),
    "an exchange with no proxy fence": (
        "race", "no proxy fence", EXCHANGE.format("$", "SEND(1 - b, 1 - b)") + "CLUSTER", "PROXY", "", OTHER,
    ),
    "a barrier that is not mapped": (
        "out_of_bounds", "mbarrier in another", EXCHANGE.format("PROXY", "SEND(1 - b, $)") + "CLUSTER",
        "1 - b", "b", OTHER,
    ),
    "a source changed before the other block has it": (
        "race", "bulk copy", EXCHANGE.format("PROXY", "SEND(1 - b, 1 - b)") + "$ s[t] = 0; CLUSTER",
        "CLUSTER", "SYNC", OTHER,
    ),
    "a remote barrier that may not be ready": (
        "uninitialized", "initialized",
        "INIT(0, 1) $ if (!t) { EXPECT(0, 512) if (b) MULTICAST(3) } WAIT(0, 0) y[t] = d[t];", "RELAXED",
        "SYNC", TWICE,
    ),
    "a multicast that leaves out a block": (
        "deadlock", "512 bytes pending",
        "INIT(0, 1) CLUSTER if (!t) { EXPECT(0, 512) if (!b) MULTICAST($) } WAIT(0, 0) y[t] = d[t]; CLUSTER",
        "15", "11", np.tile(T, 4),
    ),
    "wgmma with no proxy fence": (
        "race", "no proxy fence", "ONES $ SYNC FENCE MMA COMMIT DONE(0) y[t] = c0;", "PROXY", "", DOT,
    ),
    "wgmma with no barrier": (
        "race", "nothing orders", "ONES PROXY $ FENCE MMA COMMIT DONE(0) y[t] = c0;", "SYNC", "__syncwarp();",
        DOT,
    ),
    "no wgmma fence": (
        "race", "no wgmma.fence", "ONES PROXY SYNC $ MMA MMA COMMIT DONE(0) y[t] = c0;", "FENCE", "", 2 * DOT,
    ),
    "no wgmma fence after scaling": (
        "race", "since its registers were written",
        'ONES PROXY SYNC FENCE MMA COMMIT DONE(0) c0 *= t;'
        'PTX("" : "+r"(c0) :) $ MMA COMMIT DONE(0) y[t] = c0;',
        "FENCE", "", 32 + 32 * T,
    ),
    "no wgmma wait": (
        "race", "still holds", "ONES PROXY SYNC FENCE MMA COMMIT $ y[t] = c0;", "DONE(0)", "DONE(1)", DOT,
    ),
    "no wgmma commit": (
        "race", "still holds", "ONES PROXY SYNC FENCE MMA $ DONE(0) y[t] = c0;", "COMMIT", "", DOT,
    ),
    "a matrix changed under a wgmma": (
        "race", "with a wgmma", "ONES PROXY SYNC FENCE MMA COMMIT $ SYNC s[t] = 0; DONE(0) y[t] = c0;",
        "DONE(0)", "", DOT,
    ),
    "part of a warpgroup": (
        "deadlock", "warpgroup", "ONES PROXY SYNC if (t < $) { FENCE MMA COMMIT DONE(0) } SYNC y[t] = c0;",
        "x[128]", "x[64]", DOT,
    ),
    "a matrix that was never written": (
        "uninitialized", "stores", "if (t < $) ONES PROXY SYNC FENCE MMA COMMIT DONE(0) y[t] = c0;", "128",
        "100", DOT,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_found_and_its_repair_passes(cuda, name):
    kinds, text, kernel, right, wrong, expected = CASES[name]

    def run(filling):
        x, y, blocks = (
            np.arange(1024, dtype=np.int32),
            np.zeros(len(expected), np.int32),
            len(expected) // 128,
        )
        body = PRELUDE + kernel.replace("$", filling)
        cuda("int *x, int *y", body, x, y, grid=blocks, block=128, cluster=blocks, arch="sm_90a")
        return y

    np.testing.assert_array_equal(run(right), expected)
    with pytest.raises(SimulationError, match=text or None) as caught:
        run(wrong)
    assert caught.value.kind in kinds.split("|")
    assert caught.value.span.file == "/k.cu"


def test_counts_states_and_dropped_arrivals(cuda):
    body = r"""
        unsigned long long state;
        INIT(0, 5)
        PTX("mbarrier.arrive.noComplete.shared.b64 %0, [%1], 2;" : "=l"(state) : "r"(S(bar)))
        PTX("mbarrier.pending_count.b64 %0, %1;" : "=r"(y[0]) : "l"(state))
        #define TEST(i) PTX("{ .reg .pred p; mbarrier.test_wait.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }" \
            : "=r"(y[i]) : "l"(bar), "l"(state))
        PTX("mbarrier.expect_tx.shared.b64 [%0], 7;" :: "r"(S(bar)))
        PTX("mbarrier.arrive_drop.shared.b64 _, [%0], 3;" :: "r"(S(bar)))
        TEST(1)
        PTX("mbarrier.complete_tx.shared.b64 [%0], 7;" :: "r"(S(bar)))
        TEST(2)
        PTX("mbarrier.arrive.noComplete.shared.b64 %0, [%1], 1;" : "=l"(state) : "r"(S(bar)))
        PTX("mbarrier.pending_count.b64 %0, %1;" : "=r"(y[3]) : "l"(state))
    """
    y = np.full(4, -1, np.int32)
    cuda("int *y", PRELUDE + body, y, block=1, arch="sm_90")
    assert y.tolist() == [5, 0, 1, 2]


def test_blocks_add_into_one_another_asynchronously(cuda):
    body = r"""
        INIT(0, 1) s[t] = t; d[t] = 0; PROXY CLUSTER
        if (!t) EXPECT(0, 1024)
        if (!t) PTX("cp.reduce.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes.add.s32"
            " [%0], [%1], 512, [%2];" :: "r"(S(at(d, 1 - b))), "r"(S(s)), "r"(S(at(bar, 1 - b))))
        PTX("red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.s32 [%0], %1, [%2];"
            :: "r"(S(at(d + t % 2, 1 - b))), "r"(b), "r"(S(at(bar, 1 - b))))
        WAIT(0, 0) y[t] = d[t]; CLUSTER
    """
    y = np.zeros((2, 128), np.int32)
    cuda("int *y", PRELUDE + body, y, grid=2, block=128, cluster=2, arch="sm_90")
    np.testing.assert_array_equal(y, [T + 64 * (T < 2), T])
