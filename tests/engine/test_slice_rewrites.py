import numpy as np
import pytest

import outboard as ob
from support.engine import Engine

A, B = np.arange(12.0).reshape(2, 6), -np.arange(6.0).reshape(2, 3)
WITHIN_A_PART = [np.s_[:, -3:], np.s_[1, -1], np.s_[:, 1:6:2], np.s_[::-1, 8:5:-1]]
ACROSS_PARTS = [np.s_[:, 5:7], np.s_[0], np.s_[:, 6:4:-1]]


@pytest.mark.parametrize("key", WITHIN_A_PART + ACROSS_PARTS, ids=str)
def test_a_slice_within_one_part_joins_nothing(key):
    engine = Engine()
    (result,) = engine.run(lambda a, b: ob.concatenate([a, b], 1)[key], A, B)
    np.testing.assert_array_equal(result, np.concatenate([A, B], 1)[key], strict=True)
    assert ("concatenate" in engine.primitives) == (key in ACROSS_PARTS)
