import numpy as np
import pytest

import outboard as ob
from support import servers

RANDOM = np.random.default_rng(0)
X, W, B = RANDOM.normal(size=3), RANDOM.normal(size=(3, 2)), RANDOM.normal(size=2)


def close(actual, expected, tolerance=1e-10):
    """Compare two trees, of which either may have tensors of any library."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = tuple(actual.values()), tuple(expected.values())
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            close(*pair, tolerance)
    else:
        assert tuple(actual.shape) == tuple(expected.shape)
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=tolerance, atol=tolerance)


@pytest.fixture(params=["traced", "eager"])
def run(request, ws):
    def eagerly(function, *args):
        with ws:
            return function(*args)

    return eagerly if request.param == "eager" else lambda f, *args: ws.function(f)(*args)


def differences(function, x, step=1e-6):
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    columns = [(function(x + d) - function(x - d)) / (2 * step) for d in steps]
    return np.stack(columns, -1).reshape(*columns[0].shape, *x.shape)


@pytest.mark.parametrize("argnums", [0, -1, (1, 0), (0,)])
def test_trees_equal_those_of_pytorch(run, argnums):
    torch = servers.need_module("torch")

    def layer(library):
        def function(x, p):
            h = library.tanh(x @ p["w"] + p["b"])
            return {"h": h, "pair": ((h * h).sum(), x[:, None] * p["b"])}

        return function

    given = torch.tensor(X), {"w": torch.tensor(W), "b": torch.tensor(B)}
    expected = torch.func.jacrev(layer(torch), argnums)(*given)
    close(run(ob.jacobian(layer(ob), argnums), X, {"w": W, "b": B}), expected)


def test_nesting_gives_hessians_and_more(run):
    torch = servers.need_module("torch")

    def energy(library):
        return lambda w, x: library.logsumexp(library.sin(x @ w), 0)

    ours, theirs = energy(ob), energy(torch)
    for argnums in (0, (0, 1), 1):
        ours, theirs = ob.jacobian(ours, argnums), torch.func.jacrev(theirs, argnums)
        close(run(ours, W, X), theirs(torch.tensor(W), torch.tensor(X)))


def recurrence(x):
    return ob.scan(lambda h, v: (ob.tanh(h * v + x), h), x, x)[1]


def newton(x):
    a = 2 + x * x
    return ob.while_loop(lambda y: abs(y * y - a).max() > 1e-13, lambda y: (y + a / y) / 2, a)


def attended(x):
    q = (x[:, None] * ob.asarray(B)).reshape(1, 1, 3, 2)
    return ob.attention(q, q * q, ob.sin(q), causal=True)


def convolved(x):
    return ob.max_pool(ob.conv(ob.outer(x, x * x)[None, None], x[1:].reshape(1, 1, 1, 2)), 2)


def masked(x):
    return ob.sort(x[x < x.max()]) ** 2 * ob.take(x, np.array([2, 2]))


@pytest.mark.parametrize(
    "function", [recurrence, ob.recompute(recurrence), newton, attended, convolved, masked]
)
def test_it_agrees_with_finite_differences(ws, function):
    close(ws.function(ob.jacobian(function))(X), differences(ws.function(function), X), 1e-7)


def test_it_is_mapped_differentiated_and_scanned(ws):
    def penalty(w, xs):
        return (ob.vmap(ob.jacobian(lambda x: ob.tanh(x @ w)))(xs) ** 2).sum()

    def scanned(w, xs):
        trip = lambda _, x: (None, ob.jacobian(lambda x: ob.tanh(x @ w))(x))  # noqa: E731
        return (ob.scan(trip, None, xs)[1] ** 2).sum()

    def reference(w):
        return np.array((((1 - np.tanh(xs @ w) ** 2)[:, :, None] * w.T) ** 2).sum())

    xs = np.stack([X, X / 2])
    for function in (penalty, scanned):
        gradient = ws.function(lambda w, xs, f=function: ob.grad(f(w, xs), w))
        close(gradient(W, xs), differences(reference, W), 1e-7)


def test_an_argument_is_apart_from_the_same_tensor_elsewhere(run):
    def partial(x):
        x = ob.asarray(x)
        return ob.jacobian(lambda a, b, none: (a * b * b * x, none, b.sum()))(x, x, None)

    first, none, unrelated = run(partial, X)
    close((first, unrelated), (np.diag(X**3), np.zeros(3)))
    assert none is None


def test_an_eager_one_has_a_history_only_if_the_caller_can_use_it(ws):
    ws.feed("w", W)
    x = ws.tensor(X)
    assert not ob.jacobian(ob.sin)(x).requires_grad
    with ob.no_grad():
        close(ob.jacobian(ob.sin)(x), np.diag(np.cos(X)))
    w = ws.parameter("w")
    (ob.jacobian(lambda x: x @ w)(x) ** 2).sum().backward()
    close(w.grad, 2 * W)


def test_the_function_runs_once_and_may_assign_blobs(ws, run):
    ws.feed("calls", np.array(0))

    def dropped(x):
        ws["calls"] = ws["calls"] + 1
        return (x * ob.random.uniform((3,))).reshape(1, 3) * ob.ones((2, 1))

    first, second = np.asarray(run(ob.jacobian(dropped), X))
    close(first, second)
    assert (ws.fetch("calls"), np.count_nonzero(first)) == (1, 3)


def test_the_program_does_not_grow_with_the_result(ws):
    traces = []
    function = ws.function(ob.jacobian(lambda x: traces.append(None) or ob.cumsum(ob.sin(x))))
    for n in (3, 4, 5, 6, 7):
        close(function(np.arange(n) / 2), np.tril(np.ones((n, n))) * np.cos(np.arange(n) / 2))
    assert len(traces) <= 2
    assert function(np.ones(0)).shape == (0, 0)
    small, large = (function.profile(np.ones(n)) for n in (40, 400))
    assert len(small.rows()) == len(large.rows())


def test_it_uses_custom_gradients_and_finds_nans(run):
    steep = ob.custom_gradient(lambda x: (x, lambda g: g * 7))
    close(run(ob.jacobian(steep), X), 7 * np.eye(3))
    with pytest.raises(ob.CheckError, match="the first NaN is in its gradient"), ob.find_nans():
        run(ob.jacobian(ob.sqrt), np.array([0.0, 1.0]))


def test_a_float_argument_has_one(ws):
    result = ws.function(ob.jacobian(lambda rate, x: ob.exp(rate * x)))(0.5, X)
    close(result, X * np.exp(X / 2), 1e-6)


@pytest.mark.parametrize(
    ("function", "argnums", "x", "message"),
    [
        (ob.sin, 1, X, "argnums=1 needs distinct positions among 1 arguments"),
        (ob.sin, (0, -1), X, "needs distinct positions"),
        (ob.negative, 0, np.arange(3), "only floats have gradients, not int64"),
        (ob.argmax, 0, X, "only floats have gradients, not int64"),
        (lambda x: None, 0, X, "needs a tensor among the arguments, and in the result"),
    ],
)
def test_misuse_is_refused(run, function, argnums, x, message):
    with pytest.raises(ob.InvalidArgumentError, match=message):
        run(ob.jacobian(function, argnums), x)
