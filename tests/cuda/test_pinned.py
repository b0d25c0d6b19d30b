"""Pinned memory is lent for as long as any view of it lives."""

import numpy as np

from outboard_kernels.cuda.pinned import PinnedPool
from outboard_kernels.program import Spec

THIRD = Spec(np.dtype(np.float32), (300, 100))


def test_a_part_is_lent_again_only_when_its_last_view_has_gone():
    block = np.empty(3 * THIRD.nbytes + 1000, np.uint8)
    pool = PinnedPool(block)
    row = pool.empty(THIRD).T[5]
    others = [pool.empty(THIRD) for _ in range(3)]
    assert [np.shares_memory(other, block) for other in others] == [True, True, False]
    assert not any(np.shares_memory(other, row) for other in others)
    del row
    again = pool.empty(THIRD)
    assert (again.ctypes.data, again.shape, again.dtype) == (block.ctypes.data, *THIRD[::-1])
