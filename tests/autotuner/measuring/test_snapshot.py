import pickle

import numpy as np

from tilery.autotuner.measuring.snapshot import Snapshot


def test_copies_keep_their_layout_and_share_memory_only_with_one_another():
    whole = np.arange(24, dtype=np.float32).reshape(4, 6)
    broadcast = np.broadcast_to(np.int8(3), (2, 2))
    given = [whole[::-1, ::2], whole.T, whole[1:, 1], broadcast, np.empty((0, 3)), np.array(5)]
    *copies, scalar = pickle.loads(pickle.dumps(Snapshot.of([*given, 1.5]))).thaw()
    assert scalar == 1.5
    for copy, original in zip(copies, given, strict=True):
        np.testing.assert_array_equal(copy, original, strict=True)
        assert (copy.strides, copy.flags.writeable) == (original.strides, original.flags.writeable)
        assert copy.ctypes.data % 64 == original.ctypes.data % 64
    copies[1][...] = -1
    assert (copies[0] == -1).all() and (copies[2] == -1).all()
    assert whole.min() == 0
