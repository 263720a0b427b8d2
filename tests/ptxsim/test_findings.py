"""Each fault is found, and the nearest correct kernel has no finding."""

import pickle

import numpy as np
import pytest

from tilery.ptxsim import SimulationError

PRELUDE = r"""
__shared__ __align__(16) int s[256];
#define SHARED(p) ((unsigned)__cvta_generic_to_shared(p))
#define COPY(to, from) asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(SHARED(to)), "l"(from))
#define PTX(text) asm volatile(text ::: "memory")
#define SYNC __syncthreads();
"""
THREAD = np.arange(64)
COMMIT = 'PTX("cp.async.commit_group;");'
WAIT = 'PTX("cp.async.wait_all;");'
FLAG = "(volatile int *)(x + 255)"

# The finding, a kernel with `$` for its weak spot, the right and the wrong filling, and the right `y`.
CASES = {
    "read after write": ("race", "s[t] = t; $ y[t] = s[63 - t];", "SYNC", "", 63 - THREAD),
    "write after read": ("race", "s[t] = t; SYNC y[t] = s[63 - t]; $ s[t] = x[t];", "SYNC", "", 63 - THREAD),
    "write after one of many reads": (
        "race",
        "s[t] = 7; SYNC if (t < 32) y[t] = s[0]; $ if (t >= 32) { y[t] = s[x[0]]; __syncwarp(); s[0] = 1; }",
        "SYNC",
        'PTX("");',
        7,
    ),
    "one warp": ("race", "s[t] = t; $ y[t] = s[t ^ 1];", "__syncwarp();", "", THREAD ^ 1),
    "two warps": ("race", "s[t] = t; $ y[t] = s[t ^ 32];", "SYNC", "__syncwarp();", THREAD ^ 32),
    "half a warp": (
        "race",
        "s[t] = t; __syncwarp(0xffffu << (t & 16)); y[t] = s[t ^ $];",
        "8",
        "16",
        THREAD ^ 8,
    ),
    "warp barriers in both branches": (
        "race",
        'if (t & 1) { s[t] = t; PTX("$"); y[t] = s[t - 1]; } else { s[t] = t; PTX("$ "); y[t] = s[t + 1]; }',
        "bar.warp.sync -1;",
        "",
        THREAD ^ 1,
    ),
    "stores at once": ("race", "y[t] = 5; y[64] = $;", "1", "t", 5),
    "stores in turn": (
        "race",
        'y[t] = 5; if (t == 0) y[64] = 1; PTX(""); if (t == 1) y[64] = $;',
        "1",
        "2",
        5,
    ),
    "bytes of a word": (
        "race",
        "((char *)s)[t] = t; $ y[t] = s[t / 4] >> t % 4 * 8 & 255;",
        "SYNC",
        "",
        THREAD,
    ),
    "global memory": ("race", "x[t] = -t; $ y[t] = x[63 - t];", "SYNC", "", THREAD - 63),
    "an atomic and a read": ("race", "atomicAdd(x, 2); $ y[t] = x[0];", "SYNC", "", 128),
    "an atomic and a write": (
        "race",
        "if (!t) s[0] = 0; $ atomicAdd(s, 1); SYNC y[t] = s[0];",
        "SYNC",
        "",
        64,
    ),
    "a swap of one byte and a write": (
        "race",
        "if (!t) atomicCAS(x + 1, 1, 5); if (t == 32) ((char *)(x + 1))[$] = 9; y[t] = 1;",
        "1",
        "0",
        1,
    ),
    "producer and consumer": (
        "race",
        'if (t >= 32) { s[t] = t; PTX("bar.arrive 1, 64;"); $ }'
        'else { PTX("bar.sync 1, 64;"); t = s[t + 32] - 32; }'
        "y[threadIdx.x] = t;",
        "",
        "s[t] = 0;",
        THREAD,
    ),
    "a flag with fences": (
        "race",
        f"if (t == 63) {{ s[0] = x[9]; $ *{FLAG} = -1; }}"
        f"while (*{FLAG} != -1); __threadfence_block(); y[t] = s[0];",
        "__threadfence_block();",
        "",
        9,
    ),
    "a lock within a warp": (
        "race",
        "while (atomicCAS(x, 0, 1)); $ y[64] += 1; __threadfence(); atomicExch(x, 0); SYNC y[t] = y[64];",
        "__threadfence();",
        'PTX("");',
        64,
    ),
    "a compare-and-swap loop": (
        "race",
        "int seen, old = *x; do { seen = old; old = atomicCAS(x, seen, seen + 2); } while (old != seen);"
        "$ y[t] = *x;",
        "SYNC",
        "",
        128,
    ),
    "a copy with no wait": ("race", "COPY(s + t, x + t); $ y[t] = s[t];", WAIT, 'PTX("");', THREAD),
    "a copy with no commit": (
        "race",
        'COPY(s + t, x + t); $ PTX("cp.async.wait_group 0;"); y[t] = s[t];',
        COMMIT,
        "",
        THREAD,
    ),
    "a copy in a later group": (
        "race",
        f"COPY(s + t, x + t); {COMMIT} COPY(s + 64 + t, x); {COMMIT}"
        'PTX("cp.async.wait_group 1;"); y[t] = s[t + $];',
        "0",
        "64",
        THREAD,
    ),
    "a barrier before the wait": (
        "race",
        "COPY(s + t, x + t); $ y[t] = s[63 - t];",
        f"{WAIT} SYNC",
        f"SYNC {WAIT}",
        63 - THREAD,
    ),
    "a copy's source": (
        "race",
        f"COPY(s + t, x + t); $ x[t] = -1; {WAIT} y[t] = s[t];",
        WAIT,
        'PTX("");',
        THREAD,
    ),
    "past an array": ("out_of_bounds", "y[t] = x[t + $];", "192", "193", THREAD + 192),
    "before an array": ("out_of_bounds", "y[t] = x[t - $];", "0", "1", THREAD),
    "past a shared array": ("out_of_bounds", "s[t + $] = t; SYNC y[t] = s[255];", "192", "193", 63),
    "past a local array": (
        "out_of_bounds",
        "int l[8]; for (int i = 0; i < 8; i++) l[i] = x[i]; y[t] = l[t % $];",
        "8",
        "9",
        THREAD % 8,
    ),
    "a wide load": ("misaligned", "int4 v = *(int4 *)(x + $); y[t] = v.x + v.y + v.z + v.w;", "4", "2", 22),
    "an undefined result": (
        "uninitialized",
        "if (t < $) s[t] = t; SYNC y[t] = s[63 - t] + 1;",
        "64",
        "63",
        64 - THREAD,
    ),
    "an undefined address": (
        "uninitialized",
        "if (t < $) s[t] = t; SYNC y[t] = x[s[t]];",
        "64",
        "63",
        THREAD,
    ),
    "an undefined branch": (
        "uninitialized",
        "if (t < $) s[t] = t; SYNC if (s[t] >= 0) y[t] = 1;",
        "64",
        "63",
        1,
    ),
    "an undefined value that is dropped": (
        "uninitialized",
        "if (t < 32) s[t] = 3; SYNC int v = ((volatile int *)s)[t]; y[t] = x[t] < $ ? v : 3;",
        "32",
        "33",
        3,
    ),
    "undefined bytes that are dropped": (
        "uninitialized",
        "((char *)s)[4 * t] = t; SYNC y[t] = ((volatile int *)s)[t] & $;",
        "255",
        "511",
        THREAD,
    ),
    "a lane outside the mask": (
        "uninitialized",
        "y[t] = t % 32 < 16 ? __shfl_sync(0xffff, x[1], $) : 1;",
        "15",
        "16",
        1,
    ),
    "a barrier's count": ("deadlock", 'PTX("bar.sync 1, $;"); y[t] = 1;', "64", "96", 1),
    "two barriers": (
        "deadlock",
        'if (t < 32) PTX("bar.sync 1;"); else PTX("bar.sync  $;"); y[t] = 1;',
        "1",
        "2",
        1,
    ),
    "a barrier in half a warp": ("deadlock", "if (t < $) SYNC __syncwarp(); SYNC y[t] = 1;", "64", "16", 1),
    "a flag that nobody sets": ("deadlock", f"while (*{FLAG} != $); y[t] = 1;", "255", "0", 1),
    "a trap": ("assertion", "if (x[t] == $) __trap(); y[t] = 1;", "64", "63", 1),
    "an assert": ("assertion", "assert(x[t] != $); y[t] = 1;", "64", "63", 1),
}


@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_found_and_its_fix_is_clean(cuda, name):
    kind, body, right, wrong, expected = CASES[name]

    def run(filling):
        x, y = np.arange(256, dtype=np.int32), np.zeros(65, np.int32)
        cuda("int *x, int *y", PRELUDE + body.replace("$", filling), x, y)
        return y[:64]

    np.testing.assert_array_equal(run(right), expected)
    with pytest.raises(SimulationError) as caught:
        run(wrong)
    assert caught.value.kind == kind, caught.value


def test_a_loop_that_polls_and_counts_lets_the_other_lanes_run(cuda):
    y = np.zeros(2, np.int32)
    body = "if (t) { int i = 0; while (!atomicOr(y, 0)) i++; atomicMax(y + 1, i); } else atomicExch(y, 1);"
    cuda("int *y", body, y, block=4)
    assert y[0] == 1


def test_a_loop_that_only_passes_barriers_is_no_deadlock(cuda):
    y, barrier = np.zeros(1, np.int32), 'asm volatile("bar.sync 1;");'
    looping = f"do {{ {barrier} {barrier} }} while (!*y);"
    cuda("volatile int *y", f"if (t < 32) {{ {looping} }} else {{ {barrier * 21} *y = 1; {barrier} }}", y)
    assert y[0] == 1


def test_a_race_names_both_lines_and_both_threads(cuda):
    with pytest.raises(SimulationError) as caught:
        cuda("int *y", "__shared__ int s[64];\ns[t] = t;\ny[t] = s[63 - t]; \n", np.zeros(64, np.int32))
    lines = str(pickle.loads(pickle.dumps(caught.value))).splitlines()
    assert lines[0].startswith("/k.cu:3: race: thread 0 of block 0 reads byte 252 of shared variable")
    assert lines[1:] == [
        "    y[t] = s[63 - t];",
        "/k.cu:2: thread 63 of block 0 writes it, and nothing orders the two",
        "    s[t] = t;",
        "hint: put a barrier between them",
    ]


def test_blocks_race_unless_they_store_equal_values(cuda):
    y = np.zeros(1, np.int32)
    cuda("int *y", "y[0] = 1;", y, grid=3)
    for body in ["y[0] = b;", "y[0] = 1 + b / 2;", "if (!t) y[0] += 1;", "atomicAdd_block(y, 1);"]:
        with pytest.raises(SimulationError, match=r"block [12]") as caught:
            cuda("int *y", body, y, grid=3)
        assert caught.value.kind == "race"


def test_a_block_can_wait_for_a_later_one(cuda):
    body = """
        y[64 * b + t] = b; __syncthreads();
        if (!t) { $; atomicAdd(count, 1); for (int i = 0; atomicAdd(count, 0) < 3; i++) __nanosleep(i); $; }
        __syncthreads(); z[64 * b + t] = y[64 * ((b + 1) % 3) + t];
    """

    def run(fence):
        y, z, count = np.zeros(192, np.int32), np.zeros(192, np.int32), np.zeros(1, np.int32)
        cuda("int *y, int *z, int *count", body.replace("$", fence), y, z, count, grid=3)
        return z

    np.testing.assert_array_equal(run("__threadfence()"), np.repeat([1, 2, 0], 64))
    with pytest.raises(SimulationError, match="race"):
        run("__threadfence_block()")


def test_arguments_that_overlap_race(cuda):
    x = np.arange(65, dtype=np.int32)
    with pytest.raises(SimulationError, match=r"race.*argument 0 and 1"):
        cuda("int *x, int *y", "y[t] = x[t];", x[:-1], x[1:])


def test_null_read_only_and_skewed_arrays_are_faults(cuda):
    frozen = np.zeros(64, np.int64)
    frozen.flags.writeable = False
    skewed = np.zeros(129, np.int32)[1:]
    for argument, message in [(None, "address 0x0"), (frozen, "read-only"), (skewed, "multiple of 8")]:
        with pytest.raises(SimulationError, match=message):
            cuda("long long *y", "y[t] = 1;", argument)
    assert not frozen.any()


@pytest.mark.parametrize(
    "type, index, conflicts",
    [("int", "t", 0), ("int", "0", 0), ("int", "2 * t", 1), ("int", "32 * t", 31), ("int", "33 * t", 0),
     ("char", "t", 0), ("long long", "t", 0), ("int4", "t", 0), ("int4", "8 * t", 28)],
)  # fmt: skip
def test_bank_conflicts(cuda, type, index, conflicts):
    body = f"extern __shared__ {type} s[]; s[{index}] = {type.replace('long long', 'size_t')}();"
    assert cuda("", body, block=32, shared_bytes=8192).bank_conflicts == conflicts


@pytest.mark.parametrize("index, sectors", [("t", 8), ("t + 1", 10), ("0", 2), ("8 * t", 64)])
def test_global_sectors(cuda, index, sectors):
    report = cuda("int *y", f"y[{index}] = 1;", np.zeros(512, np.int32))
    assert (report.global_sectors, report.instructions["st"]) == (sectors, 2)
