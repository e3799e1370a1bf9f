import numpy as np

from reloom.tensor import buffers
from reloom.tensor.buffers import new_buffer, reusing_buffers
from reloom.tensor.dtypes import BFLOAT16, BYTE, raw


def test_memory_is_used_again_only_when_no_view_is_left():
    with reusing_buffers():
        first = new_buffer((1024, 1500), BFLOAT16)
        address, view = first.ctypes.data, raw(first[3:5])
        del first
        second = new_buffer((1024, 1500), BFLOAT16)
        assert not np.shares_memory(second, np.asarray(view))
        del view
        assert len(buffers._pool.free) == 1
        assert new_buffer((4 << 20,), BYTE).ctypes.data == address
    del second
    assert not buffers._pool.free


def test_idle_buffers_make_way_for_those_of_another_size():
    with reusing_buffers():
        held = [new_buffer((2 << 20,), BYTE) for _ in range(5)]
        held[:] = []
        held.append(new_buffer((8 << 20,), BYTE))
        assert [size for size, _ in buffers._pool.free] == [2 << 20]
