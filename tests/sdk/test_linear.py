"""Seeded property tests: products and norms are NumPy's, and attention is PyTorch's."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import outboard as ob
from support.servers import need_module

quickly = settings(max_examples=100, derandomize=True, deadline=None, database=None)
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)


@pytest.fixture(scope="module")
def ws(client):
    return client.workspace("linear")


def small_integers(shape, dtype=np.float32):
    """Their sums and products are exact, in whatever order."""
    return np.asarray(np.random.default_rng(shape).integers(-3, 4, shape), dtype)


@st.composite
def summations(draw):
    extents = {letter: draw(st.sampled_from([2, 3, 2, 3, 1, 0])) for letter in "abcZ"}
    terms, shapes = [], []
    for _ in range(draw(st.integers(1, 4))):
        letters = draw(st.text("abcZ", max_size=3))
        broadcast = draw(st.sampled_from(["", "", "a", "Z"]))
        shape = [1 if letter == broadcast else extents[letter] for letter in letters]
        unnamed = draw(st.sampled_from([None, None, (), (2,), (3, 1), (3, 2)]))
        if unnamed is not None:
            at = draw(st.integers(0, len(letters)))
            letters, shape[at:at] = f"{letters[:at]}...{letters[at:]}", unnamed
        terms.append(letters)
        shapes.append(tuple(shape))
    used = draw(st.permutations(sorted(set("".join(terms)) - {"."})))
    output = draw(st.permutations(["...", *used[: draw(st.integers(0, len(used)))]]))
    return ",".join(terms) + draw(st.sampled_from(["", "->" + "".join(output)])), shapes


@quickly
@given(summations(), st.sampled_from([np.float32, np.int32]))
def test_einsum(ws, summation, dtype):
    subscripts, shapes = summation
    operands = [small_integers(shape, dtype) for shape in shapes]
    result = ws.function(partial(ob.einsum, subscripts))(*operands)
    np.testing.assert_array_equal(result, np.einsum(subscripts, *operands), strict=True)


def test_einsum_avoids_an_outer_product_that_no_memory_holds(ws):
    x = np.ones(1_000_000, np.float32)
    assert ws.function(lambda x: ob.einsum("i,j,i,j", x, x, x, x))(x) == np.float32(1e12)


def test_einsum_takes_many_operands(ws):
    product = ws.function(lambda x: ob.einsum(",".join("i" * 101) + "->i", *[x] * 101))
    assert product(np.int32([1, -1, 0])).tolist() == [1, -1, 0]


@quickly
@given(st.sampled_from(["dot", "outer"]), SHAPES, SHAPES)
def test_dot_and_outer(ws, name, left, right):
    a, b = small_integers(left), small_integers(right, np.int16)
    product = ws.function(getattr(ob, name))
    try:
        expected = getattr(np, name)(a, b)
    except ValueError:
        with pytest.raises(ob.ShapeError):
            product(a, b)
    else:
        np.testing.assert_array_equal(product(a, b), expected, strict=True)


@quickly
@given(
    arrays.array_shapes(min_dims=1, max_dims=3, max_side=4),
    st.sampled_from([None, "fro", 0, 1, -1, 3, 0.5, -2.5, np.inf, -np.inf]),
    st.sampled_from([None, 0, -1, (0, 1), (-1, 0)]),
    st.booleans(),
)
def test_norm(ws, shape, order, axis, keepdims):
    x = small_integers(shape)
    norm = ws.function(lambda x: ob.norm(x, order, axis, keepdims))
    try:
        with np.errstate(divide="ignore"):
            expected = np.linalg.norm(x, order, axis, keepdims)
    except ValueError:
        with pytest.raises(ob.InvalidArgumentError):
            norm(x)
    else:
        np.testing.assert_allclose(norm(x), expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize("order", [None, 3, 0.5])
@pytest.mark.parametrize("size", [1e20, 1e-30, 0, np.inf])
def test_norm_and_its_gradient_at_extremes(ws, order, size):
    both = ws.function(lambda x: (y := ob.norm(x, order), ob.grad(y, x)))
    norm, gradient = both(np.float32([size, 0, -size]))
    factor = 2 ** (1 / (order or 2))
    slope = factor / 2 if 0 < size < np.inf else 0
    np.testing.assert_allclose(norm, factor * size, rtol=1e-6)
    np.testing.assert_allclose(gradient, [slope, 0, -slope], rtol=1e-6)


@pytest.mark.parametrize("masking", ["none", "causal", "bools", "floats"])
def test_attention_and_its_gradients(ws, masking):
    torch = need_module("torch")
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(2, 3, length, 4)).astype(np.float32) for length in (5, 6, 6)]
    scores = rng.normal(size=(2, 1, 5, 6)).astype(np.float32)
    mask = {"bools": scores > -0.5, "floats": scores}.get(masking)

    @ws.function
    def ours(*inputs):
        y = ob.attention(*inputs, mask, causal=masking == "causal")
        return y, *ob.grad((y * y).sum(), list(inputs))

    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    y = torch.nn.functional.scaled_dot_product_attention(
        *leaves, None if mask is None else torch.tensor(mask), is_causal=masking == "causal"
    )
    expected = y.detach(), *torch.autograd.grad((y * y).sum(), leaves)
    for got, want in zip(ours(*inputs), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("scale", [0.3, np.array(0.3), np.array([0.3, -2]).reshape(2, 1, 1)])
def test_attention_takes_a_scale_that_varies(ws, scale):
    def results(attend):
        def compute(x, scale):
            y = attend(x, scale)
            return y, ob.grad((y * y).sum(), scale)

        return ws.function(compute)(np.random.default_rng(0).normal(size=(1, 2, 5, 4)), scale)

    got = results(lambda x, scale: ob.attention(x, x, x, scale=scale))
    expected = results(lambda x, scale: ob.softmax(x @ x.mT * scale) @ x)
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9)


def test_attention_scaled_by_a_length_is_traced_twice(ws):
    traces = []

    @ws.function
    def attend(x):
        traces.append(None)
        return ob.attention(x, x, x, scale=x.shape[2] ** -0.5)

    for length in range(3, 8):
        x = np.random.default_rng(length).normal(size=(1, 1, length, 4)).astype(np.float32)
        weights = np.exp(x @ x.mT / length**0.5)
        expected = weights / weights.sum(-1, keepdims=True) @ x
        np.testing.assert_allclose(attend(x), expected, atol=1e-5, strict=True)
    assert len(traces) == 2
