"""A gradient with respect to a value is right even if the compiler would rather bypass the value.

The reference is a finite difference: the program is run again with that one value nudged.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import outboard as ob

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(2, 3, 3)) * 0.7
SEEN = np.tri(3, dtype=bool)


# Each program passes the values that it offers as sources through `tap`.


def attend(tap, q, k, v):
    scores = tap("scores", tap("scaled", q * 0.5) @ tap("transposed", k.T))
    heat = tap("heat", tap("temperature", ob.asarray(np.float64(0.6))) * 2)
    logits = tap("logits", ob.where(SEEN, scores * heat, tap("fill", ob.asarray(np.float64(-1)))))
    return tap("out", tap("weights", ob.softmax(logits)) @ v)


def attention(tap, x, w):
    return attend(tap, tap("q", ob.sin(x)), tap("k", w * 0.9), tap("v", ob.cos(w)))


def recomputed(tap, x, w):
    def block(x):
        hidden = ob.tanh(x @ w)
        return hidden, ob.exp(hidden**3)

    hidden, cube = ob.recompute(ob.recompute(block))(x)
    return tap("hidden", hidden) + tap("cube", cube)


def looped(repeat):
    def program(tap, x, w):
        k, v = tap("k", w * 0.5), tap("v", w.T)
        heat = tap("heat", tap("temperature", ob.asarray(np.float64(0.6))) * 2)
        step = lambda y: ob.softmax(y @ k.T * heat) @ ob.sin(v * heat)  # noqa: E731
        return tap("last", repeat(step, tap("first", x * 2)))

    return program


def by_scan(step, x):
    return ob.scan(lambda y, _: (step(y), None), x, length=2)[0]


def by_while_loop(step, x):
    return ob.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, step(y)), (0, x))[1]


def by_branches(step, x):
    return by_scan(lambda y: ob.cond(y.sum() < 99, step, ob.cos, y), x)


PROGRAMS = {
    "attention": attention,
    "recomputed scan": looped(ob.recompute(by_scan)),
    **{repeat.__name__: looped(repeat) for repeat in (by_scan, by_while_loop, by_branches)},
}


def target(program, order, tap, x, w):
    loss = (program(tap, x, w) ** 2).sum()
    return loss if order == 1 else (ob.grad(loss, x) ** 2).sum()


def gradient_of(ws, program, order, source):
    def compute(x, w):
        values = {}
        return ob.grad(target(program, order, values.setdefault, x, w), values[source])

    return ws.function(compute)(X, W)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_value_has_the_gradient_of_finite_differences(ws, name, order):
    program, shapes = PROGRAMS[name], {}

    def note(name, value):
        shapes[name] = value.shape
        return value

    ws.function(lambda x, w: program(note, x, w))(X, W)
    if order == 2:
        shapes.pop("weights", None)  # The softmax's rule uses its result, which is not nudged.

    @ws.function
    def nudged(x, w, nudges):
        return target(program, order, lambda name, value: value + nudges.get(name, 0), x, w)

    rng, still = np.random.default_rng(1), {k: np.zeros(shape) for k, shape in shapes.items()}
    for source, shape in shapes.items():
        direction = rng.normal(size=shape)
        up, down = (
            nudged(X, W, still | {source: np.asarray(direction * h)}) for h in (1e-6, -1e-6)
        )
        gradient = gradient_of(ws, program, order, source)
        assert_allclose(
            (gradient * direction).sum(), (up - down) / 2e-6, 1e-5, 1e-7, err_msg=source
        )


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("source", ["hidden", "cube"])
def test_recompute_changes_no_gradient_of_its_results(ws, monkeypatch, source, order):
    got = gradient_of(ws, recomputed, order, source)
    monkeypatch.setattr(ob, "recompute", lambda function: function)
    assert_allclose(got, gradient_of(ws, recomputed, order, source), 1e-10)


def test_the_weights_second_derivative_is_the_same_whatever_the_first_request_asks(ws):
    def second(first):
        def compute(x, w):
            weights = ob.softmax(x @ w.T)
            return ob.grad((first(weights, x, w) ** 2).sum(), weights)

        return ws.function(compute)(X, W)

    def asked_with_weights(weights, x, w):
        return ob.grad((weights @ w).sum(), [x, weights])[0]

    asked = second(lambda weights, x, w: ob.grad((weights @ w).sum(), x))
    assert_allclose(asked, second(asked_with_weights), 1e-10)


@pytest.mark.parametrize("repeat", [lambda step, x: step(step(x)), by_scan])
def test_blobs_and_eager_tensors_have_their_second_derivatives(ws, repeat):
    def penalty(x, k, v):
        y = repeat(lambda y: ob.softmax(y @ k.T) @ v, x)
        return (ob.grad((y**2).sum(), x) ** 2).sum()

    def of_blobs(x):
        k, v = ws["k"], ws["v"]
        return ob.grad(penalty(x, k, v), [k, v])

    ws.feed("k", W)
    ws.feed("v", W.T)
    x, k, v = (ws.tensor(array, requires_grad=True) for array in (X, W, W.T))
    eager = [gradient.numpy() for gradient in ob.grad(penalty(x, k, v), [k, v])]
    up, down = (ws.function(penalty)(X, W + h * X, W.T + h * W) for h in (1e-6, -1e-6))
    for of_k, of_v in (ws.function(of_blobs)(X), eager):
        assert_allclose((of_k * X + of_v * W).sum(), (up - down) / 2e-6, 1e-5)


def test_several_requests_hold_no_scores(ws):
    @ws.function
    def step(x, y):
        return [ob.grad((ob.softmax(a @ b.T * 0.5) @ b).sum(), a) for a, b in [(x, y), (y, x)]]

    x = np.ones((4096, 2), np.float32)
    assert step.profile(x, x).peak_bytes < 4096 * 4096 * 4 / 2
