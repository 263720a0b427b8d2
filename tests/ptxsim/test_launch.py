"""What the simulator does not understand, it refuses by name before anything runs."""

import numpy as np
import pytest

from tilery import ArgumentError, ptxsim

PTX = """.version 8.0
.target sm_80
.address_size 64
.visible .entry k(.param .u64 out, .param .f32 value) .maxntid 64 {
    .reg .b64 %rd<2>; .reg .b32 %r<4>; .reg .pred %p;
    ld.param.u64 %rd0, [out]; ld.param.b32 %r0, [value];
    st.global.b32 [%rd0], %r0;
    $
    ret;
}"""


def run(line="", **changes):
    out = np.zeros(2, np.float32)
    call = {"entry": "k", "grid": 1, "block": 32, "args": [out, np.float32(2)]} | changes
    return ptxsim.run(PTX.replace("$", line), **call), out


def test_plain_ptx_runs_and_is_counted_by_its_own_lines():
    report, out = run("st.b32.global [%rd0+4], %r0;", block=(33, 1, 1))
    assert out.tolist() == [2, 2]
    assert report.instructions == {"ld": 4, "st": 4, "ret": 2}
    assert [span.line for span in report.by_line] == [6, 7, 8, 9]


@pytest.mark.parametrize(
    "line, message",
    [
        ("wgmma.fence.sync.aligned;", "wgmma.fence.sync.aligned is not supported"),
        ("add.sat.s32 %r1, %r0, 1;", "modifier .sat"),
        ("add.u32 %r1, %r0;", "too few"),
        ("add.u32 %r1, %r0, 1, 2;", "too many"),
        ("add.u32 %r1, %rd0, 1;", "%rd0 is a .b64"),
        ("mov.u32 %r1, %clock;", "%clock"),
        ("mov.u32 %r4, 0;", "%r4"),
        ("fma.f32 %r1, %r0, %r0, %r0;", "needs one of .rn"),
        ("bra nowhere;", "no label nowhere"),
        ("call.uni malloc, (%r0);", "call to malloc"),
        ("cp.async.bulk.commit_group;", "bulk"),
        (".branchtargets a;", "expected"),
        ("mov.u32 %r1, 1 * 2;", "expected ';'"),
    ],
)
def test_unknown_forms_are_refused(line, message):
    out = np.zeros(2, np.float32)
    with pytest.raises(ptxsim.SimulationError, match=message) as caught:
        run(line, args=[out, np.float32(2)])
    assert (caught.value.kind, caught.value.span.line, out.any()) == ("unsupported", 8, False)


def test_text_that_is_cut_short_is_an_error():
    whole = PTX.replace("$", "")
    for length in range(len(whole)):
        with pytest.raises((ptxsim.SimulationError, ArgumentError)):
            ptxsim.run(whole[:length], "k", 1, 1, [np.zeros(2), np.float32(0)])


def test_a_register_that_was_never_written_is_undefined():
    with pytest.raises(ptxsim.SimulationError, match="thread 0 of block 0 branches on an uninitialized"):
        run("@%p ret;")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"entry": "j"}, "no kernel 'j'"),
        ({"grid": (1, 0)}, "grid must be"),
        ({"block": 1.5}, "block must be"),
        ({"block": 65}, "at most 64 threads"),
        ({"shared_bytes": -1}, "shared_bytes"),
        ({"args": []}, "takes 2 arguments"),
        ({"args": [None, 2.0]}, "cannot be a float"),
        ({"args": [None, np.float64(2)]}, "has 4 bytes, but got 8"),
        ({"args": [None, np.int32(2)]}, "is a float"),
        ({"args": [np.zeros(1, object), np.float32(2)]}, "dtype object"),
    ],
)
def test_a_wrong_launch_is_an_argument_error(changes, message):
    with pytest.raises(ArgumentError, match=message):
        run(**changes)


@pytest.mark.parametrize(
    "directive, grid, cluster, message",
    [
        ("", 3, 2, "whole clusters"),
        ("", 32, 32, "at most 16 blocks"),
        (".maxclusterrank 2", 4, 4, "at most 2 blocks"),
        (".explicitcluster", 2, None, "size of its clusters"),
        (".reqnctapercluster 2", 4, 4, "needs a cluster of"),
    ],
)
def test_a_wrong_cluster_is_an_argument_error(directive, grid, cluster, message):
    with pytest.raises(ArgumentError, match=message):
        ptxsim.run(f".target sm_90 .entry k() {directive} {{ ret; }}", "k", grid, 1, [], cluster=cluster)


def test_a_branch_through_a_table():
    out = np.zeros(2, np.int32)
    ptx = """.entry k(.param .u64 out) {
        .reg .b32 %r; .reg .b64 %rd;
        ld.param.u64 %rd, [out]; mov.u32 %r, %tid.x; mad.wide.u32 %rd, %r, 4, %rd;
        table: .branchtargets second, first;
        brx.idx %r, table;
        first: st.u32 [%rd], 5; ret;
        second: st.u32 [%rd], 7;
    }"""
    ptxsim.run(ptx, "k", 1, 2, [out])
    assert out.tolist() == [7, 5]


def test_findings_use_the_names_that_they_are_given():
    with pytest.raises(ptxsim.SimulationError, match="of Out, which has 2"):
        run(args=[np.zeros(1, np.float16), np.float32(2)], names=["Out", "value"])


def test_arithmetic_that_is_batched_keeps_its_order():
    rng, names = np.random.default_rng(0), [f"%f{i}" for i in range(6)]
    values, lines = dict(zip(names, np.arange(6, dtype=np.float32), strict=True)), []
    for i in range(300):
        d, a, b = rng.choice(names, 3)
        text, value = [
            (f"sub.f32 {d}, {a}, {b};", values[a] - values[b]),
            (f"add.f32 {d}, {a}, 1.5;", values[a] + 1.5),
            (f"@%never add.f32 {d}, {a}, {b};", values[d]),
            (f"bra L{i}; add.f32 {d}, {a}, {b}; L{i}:", values[d]),
            (f"mov.f32 {d}, {a};", values[a]),
        ][rng.choice(5, p=[0.4, 0.4, 0.05, 0.05, 0.1])]
        values[d] = value
        lines.append(text)
    starts = "".join(f"mov.f32 {name}, {i}.0;" for i, name in enumerate(names))
    stores = "".join(f"st.f32 [%out + {4 * i}], {name};" for i, name in enumerate(names))
    ptx = f""".entry k(.param .u64 out) {{
        .reg .f32 %f<6>; .reg .b64 %out; .reg .pred %never;
        ld.param.u64 %out, [out]; mov.pred %never, 0; {starts} {"".join(lines)} {stores}
    }}"""
    out = np.zeros(6, np.float32)
    ptxsim.run(ptx, "k", 1, 1, [out])
    assert out.tolist() == list(values.values())
