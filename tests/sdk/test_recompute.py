import numpy as np
import pytest

import outboard as ob

X = np.linspace(-1, 1, 1 << 14, dtype=np.float32)


def layer(x, w):
    for _ in range(8):
        x = ob.sin(x * w)
    return x


def plainly(function):
    return function


def network(wrap, depth=16):
    def gradient(x, w):
        for _ in range(depth):
            x = wrap(layer)(x, w)
        return ob.grad(x.sum(), w)

    return gradient


def test_it_gives_the_same_gradient_in_a_fraction_of_the_memory(ws):
    plain, lean = (ws.function(network(wrap)) for wrap in (plainly, ob.recompute))
    np.testing.assert_array_equal(lean(X, X + 2), plain(X, X + 2))
    assert lean.profile(X, X).peak_bytes < plain.profile(X, X).peak_bytes / 3


def test_regions_nest(ws):
    def gradient_with(outer):
        def stack(x, w):
            for _ in range(6):
                x = ob.recompute(lambda x: ob.sin(x * w))(x)
            return x

        def gradient(x, w):
            for _ in range(6):
                x = outer(stack)(x, w)
            return ob.grad(x.sum(), w)

        return ws.function(gradient)

    flat, nested = map(gradient_with, (plainly, ob.recompute))
    np.testing.assert_array_equal(nested(X, X + 2), flat(X, X + 2))
    assert nested.profile(X, X).peak_bytes < flat.profile(X, X).peak_bytes * 0.6


def test_it_repeats_its_draws_but_not_its_assignments(ws):
    ws.feed("calls", 0)

    @ob.recompute
    def noisy(x, *, scale):
        ws["calls"] += 1
        return {"y": x * ob.random.uniform(4) * scale, "label": "noisy"}

    @ws.function
    def step(x):
        result = noisy(x, scale=2)
        return result["y"], ob.grad(result["y"].sum(), x), result["label"]

    (first, gradient, label), (second, *_) = step(np.ones(4)), step(np.ones(4))
    np.testing.assert_array_equal(gradient, first)
    assert (label, ws.fetch("calls"), (first == second).any()) == ("noisy", 2, False)


def with_a_scan(x):
    return ob.scan(lambda y, row: (ob.sin(y * row), y), x[0], x)[1]


def with_a_mask(x):
    y = ob.exp(x)
    return y[y > 1] * y.sum()


def with_attention(x):
    return ob.softmax(ob.sin(x) @ x.T) @ x


def in_a_scan(wrap):
    return lambda x: ob.scan(lambda y, row: (wrap(layer)(y, row), None), x[0], x)[0]


@pytest.mark.parametrize(
    "make",
    [in_a_scan, *(lambda wrap, f=f: wrap(f) for f in (with_a_scan, with_a_mask, with_attention))],
)
def test_gradients_of_two_orders_pass_through_whatever_it_holds(ws, make):
    def derivatives(wrap):
        def compute(x):
            first = ob.grad((make(wrap)(x) ** 2).sum(), x)
            return first, ob.grad((first**2).sum(), x)

        return ws.function(compute)(np.random.default_rng(0).normal(size=(4, 3)))

    np.testing.assert_allclose(derivatives(ob.recompute), derivatives(plainly), rtol=1e-10)


def test_it_works_eagerly(ws):
    w = ws.tensor(X[:4] + 2, requires_grad=True)
    got, expected = (network(wrap, depth=1)(X[:4], w) for wrap in (ob.recompute, plainly))
    np.testing.assert_array_equal(got.numpy(), expected.numpy())
