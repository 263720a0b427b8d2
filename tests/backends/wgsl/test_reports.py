"""What the shared suite cannot ask of every target: how a kernel that cannot trap behaves after a fault."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.editing import doubling

pytestmark = pytest.mark.usefixtures("vulkan")


def test_a_kernel_that_cannot_report_has_no_buffer_for_it():
    assert [each.name for each in tilery.compile(doubling()).definition.buffers] == ["X", "Y"]


def test_one_thread_s_fault_holds_up_no_barrier_and_writes_nothing_outside():
    @T.prim_func
    def main(P: T.Tensor(64, "int32"), B: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            first, second = T.alloc_shared(64, "int32"), T.alloc_shared(64, "int32")
            second[tx] = 5
            first[P[tx]] = tx
            B[tx] = second[63 - tx] + 0 * first[tx]

    kernel, p, b = (
        tilery.compile(main),
        np.arange(64, dtype=np.int32),
        tilery.to_device(np.zeros(64, "i4"), "vulkan"),
    )
    p[9] = 70
    with pytest.raises(
        tilery.KernelError, match="out of range for first, along an axis of size 64"
    ) as caught:
        kernel(p, b)
    assert (caught.value.kind, caught.value.source_text) == ("out_of_bounds", "first[P[tx]] = tx")
    assert b.numpy().tolist() == [5] * 64
    p[9] = 9
    kernel(p, b)


def test_a_failed_assertion_ends_the_loop_that_it_guards_and_its_printing(capsys):
    @T.prim_func
    def main(step: T.int32):
        with T.Kernel(1, threads=4):
            T.print(step, "before")
            T.device_assert(step > 0, "no progress")
            place = T.alloc_var("int32")
            while place < 2:
                T.print(place)
                place += step
            T.device_assert(place > 0, "a consequence")

    kernel = tilery.compile(main)
    kernel(1)
    with pytest.raises(tilery.KernelError, match="assertion failed: no progress"):
        kernel(0)
    lines = ["before: 1", "0", "1", "before: 0"]
    assert capsys.readouterr().out.splitlines() == [f"[block 0] {line}" for line in lines]


def test_lines_that_do_not_fit_are_missed_with_a_warning(capsys, monkeypatch):
    monkeypatch.setattr("tilery.backends.gpu.reports._PRINTING_WORDS", 64)

    @T.prim_func
    def main():
        with T.Kernel(1, threads=1):
            for i in T.serial(100):
                T.print(i)

    with pytest.warns(tilery.TileryWarning, match="lines are missing"):
        tilery.compile(main)()
    assert capsys.readouterr().out.splitlines() == [f"[block 0] {i}" for i in range(7)]
