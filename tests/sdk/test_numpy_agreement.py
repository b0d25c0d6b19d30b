"""Seeded property tests: values, shapes and dtypes are NumPy's, but for the float64 rule."""

import itertools
import operator
import warnings

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import outboard as ob
from support.table import ALL, BF16, F16, F32, F64, FLOATS, assert_close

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


briefly = settings(quickly, max_examples=40)

DTYPES = st.sampled_from([dtype for dtype in ALL if dtype != BF16])
OFFSETS = st.integers(-5, 5)
COUNTS = st.integers(0, 3)


def shapes(min_rank=0, min_side=0):
    return arrays.array_shapes(min_dims=min_rank, max_dims=3, min_side=min_side, max_side=4)


@st.composite
def tensors(draw, shapes, dtypes=DTYPES, extremes=True):
    """Arrays with many ties and, with `extremes`, the values at the edges of their dtype."""
    dtype, shape = draw(dtypes), draw(shapes)
    pool = np.array([0, 1, 2, 3, -1, -2.5] if dtype.kind in "if" else [0, 0, 1, 2, 3]).astype(dtype)
    if extremes and dtype.kind == "f":
        pool = np.append(pool, np.array([np.nan, np.inf, -np.inf, -0.0], dtype))
    elif extremes and dtype.kind in "iu":
        pool = np.append(pool, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))
    return np.asarray(np.random.default_rng(draw(st.integers(0, 999))).choice(pool, shape), dtype)


def axes_of(x):
    return st.integers(-x.ndim, x.ndim - 1)


def assert_agrees(ws, expression, *inputs, reference=None, float64=False):
    """`expression` takes a module, ob or np, and then the inputs."""
    with warnings.catch_warnings(action="ignore"):
        expected = reference(*inputs) if reference else expression(np, *inputs)
    actual = ws.function(lambda *tensors: expression(ob, *tensors))(*inputs)
    if not isinstance(expected, tuple | list):
        actual, expected = [actual], [expected]
    float64 = float64 or any(x.dtype == F64 for x in inputs)
    for got, want in zip(actual, map(np.asarray, expected), strict=True):
        assert_close(got, want, F32 if want.dtype == F64 and not float64 else want.dtype)


@briefly
@given(tensors(shapes(1)), st.data())
def test_sort_and_argsort(ws, x, data):
    axis = data.draw(st.none() | axes_of(x))
    assert_agrees(
        ws,
        lambda m, x: (m.sort(x, axis), m.argsort(x, axis)),
        x,
        reference=lambda x: (np.sort(x, axis), np.argsort(x, axis, stable=True)),
    )


@briefly
@given(tensors(shapes(1)), st.data())
def test_descending_order_is_stable(ws, x, data):
    axis = data.draw(axes_of(x))
    k = data.draw(st.integers(0, x.shape[axis]))
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks, axis, stable=True)
    best = order.take(range(k), axis)
    assert_agrees(
        ws,
        lambda m, x: (m.argsort(x, axis, descending=True), *m.top_k(x, k, axis)),
        x,
        reference=lambda x: (order, np.take_along_axis(x, best, axis), best),
    )


@briefly
@given(tensors(shapes()))
def test_unique_elements(ws, x):
    assert_agrees(ws, lambda m, x: (m.unique(x), *m.unique(x, True, True, True)), x)


@briefly
@given(tensors(shapes(1, min_side=1), extremes=False), st.data())
def test_unique_slices(ws, x, data):
    axis = data.draw(axes_of(x))
    assert_agrees(ws, lambda m, x: m.unique(m.tile(x, 2), True, True, True, axis), x)


@briefly
@given(tensors(shapes()), st.lists(COUNTS, max_size=4))
def test_tile(ws, x, counts):
    assert_agrees(ws, lambda m, x: m.tile(x, counts), x)


@briefly
@given(tensors(shapes(1)), st.data())
def test_repeat(ws, x, data):
    axis = data.draw(st.none() | axes_of(x))
    extent = x.size if axis is None else x.shape[axis]
    counts = data.draw(arrays.arrays(np.int32, st.sampled_from([(), 1, extent]), elements=COUNTS))
    assert_agrees(ws, lambda m, x, counts: m.repeat(x, counts, axis), x, counts)


@briefly
@given(tensors(shapes(1)), st.data())
def test_roll_and_flip(ws, x, data):
    axes = data.draw(st.none() | axes_of(x) | st.tuples(axes_of(x), axes_of(x)))
    shifts, axis = data.draw(OFFSETS | st.tuples(OFFSETS, OFFSETS)), data.draw(axes_of(x))
    assert_agrees(ws, lambda m, x: (m.roll(x, shifts, axes), m.flip(x, axis), m.flip(x)), x)


@briefly
@given(tensors(shapes(2)), OFFSETS, st.data())
def test_triangles_and_diagonals(ws, x, k, data):
    first, second, *_ = data.draw(st.permutations(range(x.ndim)))
    assert_agrees(ws, lambda m, x: (m.tril(x, k), m.triu(x, k), m.diagonal(x, k, first, second)), x)


@briefly
@given(tensors(arrays.array_shapes(max_dims=2, min_side=0, max_side=4)), OFFSETS)
def test_diag(ws, x, k):
    assert_agrees(ws, lambda m, x: m.diag(x, k), x)


@briefly
@given(COUNTS, st.none() | COUNTS, OFFSETS, DTYPES)
def test_eye(ws, rows, columns, k, dtype):
    assert_agrees(ws, lambda m: (m.eye(rows, columns, k, dtype),), float64=True)


@briefly
@given(arrays.arrays(np.int32, shapes(), elements=st.integers(-3, 2)), DTYPES, st.data())
def test_one_hot(ws, labels, dtype, data):
    axis = data.draw(st.integers(-labels.ndim - 1, labels.ndim))
    assert_agrees(
        ws,
        lambda m, labels: m.one_hot(labels, 3, axis=axis, dtype=dtype),
        labels,
        reference=lambda labels: np.moveaxis(np.eye(3, dtype=dtype)[labels], -1, axis),
        float64=True,
    )


BOUNDS = st.integers(-9, 9) | st.integers(-90, 90).map(lambda tenths: tenths / 10)


@briefly
@given(BOUNDS, BOUNDS, BOUNDS.filter(bool))
def test_arange(ws, start, stop, step):
    assert_agrees(ws, lambda m: (m.arange(stop), m.arange(start, stop, step)))


@briefly
@given(BOUNDS, BOUNDS, st.integers(0, 9), st.booleans(), st.sampled_from([None, F16, F64, "i4"]))
def test_linspace(ws, start, stop, count, endpoint, dtype):
    assert_agrees(
        ws, lambda m: m.linspace(start, stop, count, endpoint, dtype=dtype), float64=dtype is F64
    )


@briefly
@given(tensors(shapes(1)), st.data())
def test_nonzero_and_masks(ws, x, data):
    mask = data.draw(arrays.arrays(bool, x.shape[: data.draw(st.integers(0, x.ndim))]))
    assert_agrees(ws, lambda m, x, mask: (*m.nonzero(x), x[mask], x[x > 0]), x, mask)


def test_operations_need_no_shape_while_tracing(ws):
    def expression(m, x):
        kept = x[x > 1]
        rearranged = m.pad(kept, 1), m.flip(kept), m.roll(kept, 1), m.tile(kept, (2, 2))
        return *rearranged, m.sort(-kept), m.repeat(kept, 2), m.tril(m.diag(kept, -1))

    assert_agrees(ws, expression, counted((2, 3)))


@quickly
@given(
    st.sampled_from([(2, 3, 2, 3), (3, 2, 3), (2,)]),
    st.lists(PARTS, max_size=3).map(tuple),
    st.sampled_from(["set", "add", "max", "min"]),
    st.data(),
)
def test_scatter(ws, shape, key, mode, data):
    x = data.draw(tensors(st.just(shape)))
    try:
        positions = np.arange(x.size).reshape(shape)[key]
    except IndexError:
        with pytest.raises(ob.InvalidArgumentError):
            ws.function(lambda x: ob.scatter(x, key, 1, mode))(x)
        return
    trailing = st.integers(0, positions.ndim).map(lambda first: positions.shape[first:])
    values = data.draw(tensors(trailing, st.just(x.dtype)))
    combine = {"set": lambda old, new: new, "add": np.add, "max": np.maximum, "min": np.minimum}

    def one_at_a_time(x, values):
        x = x.copy()
        for position, value in np.broadcast(positions, values):
            x.flat[position] = combine[mode](x.flat[position], value)
        return x

    assert_agrees(
        ws, lambda m, x, v: m.scatter(x, key, v, mode), x, values, reference=one_at_a_time
    )


@briefly
@given(arrays.mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=3), st.data())
def test_where_and_clip(ws, shapes, data):
    inputs = [data.draw(tensors(st.just(shape), extremes=False)) for shape in shapes.input_shapes]
    condition, a, b = inputs
    assert_agrees(ws, lambda m, a, b: m.where(condition, a, b), a, b)
    assert_agrees(ws, lambda m, a: m.where(condition, a, 0.5), a)
    assert_agrees(ws, lambda m, x, low, high: m.clip(x, low, high), *inputs)
    assert_agrees(ws, lambda m, x: (m.clip(x, 1, 2), m.clip(x, None, 1.5)), a)


@briefly
@given(tensors(shapes(1), extremes=False), st.data())
def test_cumsum(ws, x, data):
    axis = data.draw(st.none() | axes_of(x))
    assert_agrees(ws, lambda m, x: m.cumsum(x, axis), x)


@briefly
@given(tensors(shapes(min_side=1), extremes=False), st.booleans(), st.integers(0, 1), st.data())
def test_var_and_std(ws, x, keepdims, ddof, data):
    axis = data.draw(st.none() | arrays.valid_tuple_axes(x.ndim))
    options = {"ddof": ddof, "keepdims": keepdims}
    assert_agrees(ws, lambda m, x: (m.var(x, axis, **options), m.std(x, axis, **options)), x)


@briefly
@given(tensors(shapes(1, min_side=1), st.sampled_from(FLOATS)), st.booleans(), st.data())
def test_logsumexp(ws, x, keepdims, data):
    axis = data.draw(st.none() | arrays.valid_tuple_axes(x.ndim, min_size=1))

    def reference(x):
        return scipy.special.logsumexp(400 * x.astype(F64), axis, keepdims=keepdims).astype(x.dtype)

    assert_agrees(
        ws, lambda m, x: m.logsumexp(400 * x, axis, keepdims=keepdims), x, reference=reference
    )


@briefly
@given(shapes(1), st.data())
def test_concatenate_and_stack(ws, shape, data):
    parts = data.draw(st.lists(tensors(st.just(shape), extremes=False), min_size=1, max_size=2))
    axis = data.draw(st.none() | axes_of(parts[0]))
    new_axis = data.draw(st.integers(-len(shape) - 1, len(shape)))
    assert_agrees(ws, lambda m, *xs: (m.concatenate(xs, axis), m.stack(xs, new_axis)), *parts)


@briefly
@given(tensors(shapes(1)), st.data())
def test_split(ws, x, data):
    axis = data.draw(axes_of(x))
    divisors = [parts for parts in range(1, 5) if x.shape[axis] % parts == 0]
    cuts = data.draw(st.sampled_from(divisors) | st.lists(OFFSETS, max_size=3))
    assert_agrees(ws, lambda m, x: m.split(x, cuts, axis), x)


@briefly
@given(tensors(shapes(1, 1)), st.sampled_from(["constant", "edge", "reflect", "wrap"]), st.data())
def test_pad(ws, x, mode, data):
    forms = st.sampled_from([(), (2,), (x.ndim, 1), (x.ndim, 2)])
    widths = data.draw(arrays.arrays(np.int64, forms, elements=st.integers(0, 6))).tolist()
    options = {"constant_values": 3} if mode == "constant" else {}
    assert_agrees(ws, lambda m, x: m.pad(x, widths, mode, **options), x)


@briefly
@given(tensors(shapes(1, 1)), st.data())
def test_take(ws, x, data):
    axis = data.draw(st.none() | axes_of(x))
    extent = x.size if axis is None else x.shape[axis]
    indices = data.draw(arrays.arrays("i2", shapes(), elements=st.integers(-extent, extent - 1)))
    assert_agrees(ws, lambda m, x, i: (m.take(x, i, axis), m.take(x, indices, axis)), x, indices)


@briefly
@given(tensors(shapes()), st.sampled_from(ALL))
def test_casts(ws, x, dtype):
    if x.dtype.kind == "f" and dtype.kind in "iu":  # NumPy leaves what is out of range undefined
        x = np.asarray(np.where(np.isfinite(x), abs(x), 1))
    assert_agrees(ws, lambda m, x: x.astype(dtype), x, float64=True)
