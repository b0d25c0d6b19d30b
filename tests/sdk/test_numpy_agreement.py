"""Seeded property tests: indexing, broadcasting and promotion are NumPy's."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import outboard as ob
from support.table import ALL, BF16, F32, F64

quickly = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def ws(client):
    return client.workspace("numpy")


def counted(shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


PARTS = st.one_of(
    st.integers(-2, 2),
    st.slices(3),
    st.sampled_from([None, ..., True, False]),
    arrays.arrays(np.int64, st.sampled_from([(), (2,), (2, 1)]), elements=st.integers(-2, 1)),
    arrays.arrays(bool, st.sampled_from([(2,), (3,), (2, 3)])),
)


@quickly
@given(st.sampled_from([(2, 3, 2, 3), (3, 2, 3), (2,)]), st.lists(PARTS, max_size=4).map(tuple))
def test_indexing_and_its_gradient(ws, shape, key):
    x = counted(shape)
    picked = ws.function(lambda x: (x[key], ob.grad(x[key].sum(), x)))
    try:
        expected = x[key]
    except IndexError:
        with pytest.raises(ob.InvalidArgumentError):
            picked(x)
        return
    values, gradient = picked(x)
    np.testing.assert_array_equal(values, expected, strict=True)
    uses = np.bincount(np.ravel(expected).astype(int), minlength=x.size)
    np.testing.assert_array_equal(gradient.ravel(), uses)


@quickly
@given(arrays.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=4))
def test_broadcasting_and_its_gradient(ws, shapes):
    a, b = map(counted, shapes.input_shapes)
    product, gradient = ws.function(lambda a, b: (a * b, ob.grad((a * b).sum(), a)))(a, b)
    np.testing.assert_array_equal(product, a * b, strict=True)
    positions, terms = np.broadcast_arrays(a.astype(int), b)
    sums = np.bincount(positions.ravel(), terms.ravel(), minlength=a.size)
    np.testing.assert_array_equal(gradient, sums.reshape(a.shape))


@pytest.mark.parametrize("combine", [operator.add, operator.truediv, operator.matmul, operator.lt])
def test_promotion(ws, combine):
    pairs = [pair for pair in itertools.product(ALL, ALL) if BF16 not in pair]

    @ws.function
    def dtypes():
        return [combine(ob.ones(1, a), ob.ones(1, b)).dtype for a, b in pairs]

    for (a, b), dtype in zip(pairs, dtypes(), strict=True):
        expected = combine(np.ones(1, a), np.ones(1, b)).dtype
        assert dtype == (F32 if expected == F64 and F64 not in (a, b) else expected), (a, b)


def test_signed_and_unsigned_compare_exactly(ws):
    signed, unsigned = np.int64([-1, 2**62 + 1, 2**62]), np.uint64([2**64 - 1, 2**62, 2**62])
    less, equal = ws.function(lambda a, b: (a < b, a == b))(signed, unsigned)
    assert (less.tolist(), equal.tolist()) == ([True, False, False], [False, False, True])
