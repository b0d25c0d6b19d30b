import numpy as np
import pytest

import outboard as ob
from support import servers

X = np.array([-1.3, 0.4, 2.2])
W = np.array([0.7, -2.0, 1.5])


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-9, atol=1e-12)


@pytest.fixture(params=["traced", "eager"])
def run(request, ws):
    """Calls a function on arrays, and gives its results as a list of arrays."""

    def eagerly(function, *arrays):
        tensors = (ws.tensor(x).requires_grad_(x.dtype.kind == "f") for x in arrays)
        with ws:
            return [result.numpy() for result in function(*tensors)]

    return eagerly if request.param == "eager" else lambda f, *xs: list(ws.function(f)(*xs))


@ob.custom_gradient
def clipped(x, limit=1.0):
    return x, lambda g: (ob.clip(g, -limit, limit), None)


@ob.custom_gradient
def rounded(x):
    return ob.round(x), lambda g: (g,)


@ob.custom_gradient
def log1pexp(x):
    e = ob.exp(x)
    return ob.log(1 + e), lambda g: g * (1 - 1 / (1 + e))


def bent_sine(x):
    """The sine, with the gradient of something else."""
    slope = ob.cos(2 * x)
    return ob.sin(x), lambda g: g * slope


def bent_sine_in_torch(torch):
    class BentSine(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.sin())

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, g):
            return g * (2 * ctx.saved_tensors[0]).cos()

    return BentSine.apply


def test_the_usual_examples(run):
    def examples(x, w):
        with ob.find_nans():
            stable = ob.grad(log1pexp(x * 300).sum(), x)
        y = rounded(x)
        return y, ob.grad((y * w).sum(), x), ob.grad((clipped(x) * w + x).sum(), x), stable

    y, straight, limited, stable = run(examples, X, W)
    close(y, np.round(X))
    close(straight, W)
    close(limited, np.clip(W, -1, 1) + 1)
    close(stable, [0, 300, 300])
    close(run(lambda x: [ob.grad(log1pexp(x), x)], np.array(1000.0)), [1])


def test_trees_and_arguments_that_have_no_gradient(run):
    @ob.custom_gradient
    def function(pair, ids, options, power, *, scale):
        a, b = pair

        def backward(g):
            assert g["label"] is None
            of_sum, of_unused = g["floats"]
            return [of_sum * 10 + of_unused, None], None, {"c": of_sum[ids] * scale}, None

        return {"floats": (a + b**power, options["c"] * 2), "ids": ids + 1, "label": "x"}, backward

    def gradients(a, b, c, ids):
        result = function((a, b), options={"c": c}, ids=ids, power=2, scale=3)
        assert result["label"] == "x"
        return result["ids"], *ob.grad((result["floats"][0] * W).sum(), [a, b, c])

    ids = np.array([2, 0, 1])
    for actual, expected in zip(
        run(gradients, X, X, X, ids), [ids + 1, 10 * W, 0, 3 * W[ids]], strict=True
    ):
        close(actual, expected)


def test_a_tensor_that_is_passed_twice_gets_both_gradients(run):
    both = ob.custom_gradient(lambda *xs: (xs[0] * xs[1], lambda g: (2 * g, 30 * g)))
    close(run(lambda x: [ob.grad(both(x, x).sum(), x)], X), np.full((1, 3), 32))


def test_enclosed_tensors_keep_their_usual_gradients(run):
    def gradients(x, w):
        scale = w * w
        quantized = ob.custom_gradient(lambda v: (ob.round(v) * scale + x, lambda g: 5 * g))
        return ob.grad(quantized(x * w).sum(), [x, w])

    of_x, of_w = run(gradients, X, W)
    close(of_x, 5 * W + 1)
    close(of_w, 5 * X + 2 * W * np.round(X * W))


@pytest.mark.parametrize("is_traced", [True, False])
def test_an_optimizer_trains_a_layer_within_and_skips_a_gradient_of_none(ws, is_traced):
    layer = ob.nn.Linear(ws, "layer", 3, 1)
    ws.feed("a", np.ones(3, np.float32))
    ws.feed("b", np.ones(3, np.float32))
    ws.feed("layer.weight", weight := np.array([[0.25, -0.125, 0.5]], np.float32))
    optimizer = ob.optim.SGD(ws, [*layer.parameters, "a", "b"], lr=1.0, weight_decay=0.5)

    @ob.custom_gradient
    def function(a, b):
        def backward(g):
            return ob.cond(g.sum() > 0, lambda: -layer.weight[0], lambda: a), None

        return layer(a + b), backward

    def step():
        optimizer.minimize(function(ws.parameter("a"), ws.parameter("b")).sum())

    (ws.function(step) if is_traced else step)()
    np.testing.assert_allclose(ws.fetch("layer.weight"), weight / 2 - 2, rtol=1e-6)
    np.testing.assert_allclose(ws.fetch("a"), 0.5 + weight[0], rtol=1e-6)
    np.testing.assert_array_equal(ws.fetch("b"), 1)


def test_an_eager_gradient_sees_a_blob_as_the_call_did(ws):
    ws.feed("w", W)
    x = ws.tensor(X).requires_grad_()
    y = ob.custom_gradient(lambda x: (x, lambda g: g * ws["w"]))(x)
    ws.feed("w", 0 * W)
    y.sum().backward()
    close(x.grad, W)


def test_an_eager_function_may_compute_on_the_host(ws):
    @ob.custom_gradient
    def root(x):
        y = ws.tensor(np.sqrt(x.numpy()))
        return y, lambda g: g / (2 * y)

    x = ws.tensor(X**2).requires_grad_()
    first = ob.grad(root(x).sum(), x)
    close(first.numpy(), 0.5 / abs(X))
    close(ob.grad(first.sum(), x).numpy(), -0.25 / abs(X) ** 3)


def test_the_backward_function_may_ask_for_the_usual_gradient(run):
    @ob.custom_gradient
    def halved(x):
        y = ob.sin(ob.scan(lambda h, _: (h * x, None), x, length=2)[0])
        return y, lambda g: ob.grad(y, x, g) / 2

    close(run(lambda x: [ob.grad((halved(x) * W).sum(), x)], X), [1.5 * W * X**2 * np.cos(X**3)])


def test_they_nest_in_either_function(run):
    doubled = ob.custom_gradient(lambda x: (x, lambda g: 2 * g))

    @ob.custom_gradient
    def square(x):
        y = doubled(x) * x
        return y, lambda g: doubled(ob.grad(y, x, g))

    first, second = run(lambda x: (g := ob.grad(square(x).sum(), x), ob.grad(g.sum(), x)), X)
    close(first, 3 * X)
    close(second, 2 * (2 + 2))


def test_a_solver_has_its_implicit_gradient(run):
    def settled(step, z):
        unsettled = lambda z: abs(step(z) - z).max() > 1e-14  # noqa: E731
        return ob.while_loop(unsettled, step, z)

    @ob.custom_gradient
    def solve(a):
        z = settled(lambda z: a + ob.sin(z) / 4, a)
        return z, lambda g: settled(lambda u: g + u * ob.cos(z) / 4, g)

    z, slope = run(lambda a: (z := solve(a), ob.grad(z.sum(), a)), X)
    close(z, X + np.sin(z) / 4)
    close(slope, 1 / (1 - np.cos(z) / 4))
    with pytest.raises(ob.GraphError, match="while_loop in a backward function"):
        run(lambda a: [ob.grad(ob.grad(solve(a).sum(), a).sum(), a)], X)


def plainly(f, x, w):
    return f(f(x * w) * w)


def scanned(f, x, w):
    return ob.scan(lambda h, _: (f(h * w), None), x, length=2)[0]


def repeated(f, x, w):
    start = (x[0] < 0).astype(np.int64)  # Only a run can count the trips.
    return ob.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, f(h * w)), (start, x))[1]


def chosen(f, x, w):
    def trip(h, _):
        return ob.cond(w[0] > 0, lambda: f(h * w), lambda: h), None

    return ob.cond(x[0] < 0, lambda: ob.scan(trip, x, length=2)[0], lambda: x)


def recomputed(f, x, w):
    return ob.recompute(lambda h: f(h * w))(ob.recompute(f)(x * w))


def masked(f, x, w):
    whole = ob.custom_gradient(lambda x: (x[x < 9] + 0, lambda g: g))
    return plainly(f, whole(x), w)


@pytest.mark.parametrize("way", [plainly, scanned, repeated, chosen, recomputed, masked])
def test_two_orders_equal_those_of_pytorch(run, way):
    torch = servers.need_module("torch")
    x, w = (torch.tensor(array, requires_grad=True) for array in (X, W))
    y = plainly(bent_sine_in_torch(torch), x, w)
    first = torch.autograd.grad((y * y).sum(), [x, w], create_graph=True)
    second = torch.autograd.grad((first[0] * first[1]).sum(), [x, w])

    def orders(x, w):
        y = way(ob.custom_gradient(bent_sine), x, w)
        first = ob.grad((y * y).sum(), [x, w])
        return y, *first, *ob.grad((first[0] * first[1]).sum(), [x, w])

    for actual, expected in zip(run(orders, X, W), [y, *first, *second], strict=True):
        close(actual, expected.detach().numpy())


def test_true_gradients_agree_with_finite_differences(ws):
    @ob.custom_gradient
    def exp(x):
        y = ob.exp(x.detach())  # Only the custom gradient leads through this, at any order.
        return y, lambda g: g * y

    def slope(x):
        return ob.grad(exp(log1pexp(x) * x).sum(), x)

    function, step = ws.function(lambda x: (slope(x), ob.grad(slope(x).sum(), x))), 1e-6
    differences = (function(X + step)[0] - function(X - step)[0]) / (2 * step)
    np.testing.assert_allclose(function(X)[1], differences, rtol=1e-7)


def test_one_trace_serves_many_lengths(ws):
    traces = []

    @ob.custom_gradient
    def total(x):
        return x.sum(), lambda g: g * ob.arange(x.shape[0]).astype(x.dtype) / x.shape[0]

    @ws.function
    def gradient(x):
        traces.append(None)
        return ob.grad(total(x) * 2, x)

    for length in range(3, 12):
        close(gradient(np.ones(length)), 2 * np.arange(length) / length)
    assert len(traces) <= 2


def test_it_is_saved_and_runs_in_a_job(ws):
    ws.feed("w", W)

    @ws.function
    def step():
        ws["w"] -= ob.grad((clipped(ws["w"], 0.25) * X).sum(), ws["w"])

    step.start(steps=4).wait()
    close(ws.fetch("w"), W - np.sign(X))
    ws.function(lambda x: rounded(x)).save("rounded", X)
    loaded = ws.load_function("rounded")
    close(ws.function(lambda x: ob.grad((loaded(x) * W).sum(), x))(X), W)
    x = ws.tensor(X).requires_grad_()
    (loaded(x) * W).sum().backward()
    close(x.grad, W)


def test_16_bits_and_autocast(run):
    product = ob.custom_gradient(lambda a, b: (a @ b, lambda g: (g @ b.T, a.T @ g)))

    def gradients(a):
        with ob.autocast():
            ours, usual = product(a, a * a), a @ (a * a)
        half = clipped(a.astype(np.float16), limit=0.5)
        assert half.dtype == np.float16
        return [ob.grad(ob.sin(y).sum(), a) for y in (ours, usual, half)]

    a = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
    ours, usual, of_half = run(gradients, a)
    np.testing.assert_array_equal(ours, usual)
    np.testing.assert_allclose(of_half, np.cos(a).clip(-0.5, 0.5), atol=2e-3)


def test_a_float_argument_of_a_function_stays_weak(ws):
    scaled = ob.custom_gradient(lambda x, rate: (x * rate, lambda g: (g * rate, g.sum())))
    function = ws.function(lambda x, rate: (y := scaled(x, rate), *ob.grad(y.sum(), [x, rate])))
    y, of_x, of_rate = function(X.astype(np.float16), 0.5)
    assert y.dtype == of_x.dtype == np.float16
    assert (of_x.tolist(), of_rate) == ([0.5] * 3, 3)


def test_the_backward_function_draws_anew_and_makes_checks(ws):
    @ob.custom_gradient
    def noisy(x):
        def backward(g):
            ob.check(g < 5, "too steep")
            return g + ob.random.uniform(g.shape).astype(g.dtype)

        return x, backward

    gradient = ws.function(lambda x, w: ob.grad((noisy(x) * w).sum(), x))
    assert len({*gradient(X, W), *gradient(X, W)}) == 6
    with pytest.raises(ob.CheckError, match="too steep"):
        gradient(X, W + 9)


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_example_that_skips_a_branch_makes_none_of_its_backward_checks(ws, is_nested):
    @ob.custom_gradient
    def doubled(x):
        def backward(g):
            ob.check(g == x, "not the example's own gradient")
            return 2 * g

        return x, backward

    def below_three(x):
        return ob.cond(x < 3, lambda: doubled(x), lambda: x)

    def example(x):
        return ob.cond(x > 0, lambda: (below_three if is_nested else doubled)(x), lambda: x)

    gradient = ws.function(lambda x, seeds: ob.grad(ob.vmap(example)(x), x, seeds))
    x = np.array([-1.0, 1, 4, 2, -2])
    close(gradient(x, x), [-1, 2, 4 if is_nested else 8, 4, -2])
    with pytest.raises(ob.CheckError, match="own gradient"):
        gradient(x, x + np.eye(5)[1])


def test_a_method_returns_no_gradient_for_its_instance(run):
    class Layer:
        limit = 0.5

        @ob.custom_gradient
        def clip(self, x):
            return x, lambda g: ob.clip(g, -self.limit, self.limit)

        @classmethod
        @ob.custom_gradient
        def add(cls, x, y):
            return x + y, lambda g: (g * cls.limit, -g)

    def gradients(x, w):
        return ob.grad((Layer().clip(x) * W).sum(), x), *ob.grad(Layer.add(x, y=w).sum(), [x, w])

    close(run(gradients, X, W), [[0.5, -0.5, 0.5], [0.5] * 3, [-1] * 3])


def test_it_costs_no_more_than_its_operations(ws):
    def with_gradient(x):
        return (y := log1pexp(x)), ob.grad(y, x, x)

    def by_hand(x):
        y, backward = log1pexp.__wrapped__(x)
        return y, backward(x)

    ours, plain = (ws.function(f).profile(np.zeros(1 << 12)) for f in (with_gradient, by_hand))
    assert ours.peak_bytes == plain.peak_bytes
    assert sum(row.kernels for row in ours.rows()) == sum(row.kernels for row in plain.rows())
    assert not log1pexp(ws.tensor(X)).requires_grad


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda g: g, ob.AutogradError, r"returns 1 gradient\(s\) for the arguments \(x, pair\)"),
        (lambda g: (g, None, g), ob.AutogradError, "returns 3 gradient"),
        (lambda g: (g, g), ob.AutogradError, "gradient of 'pair' is not nested as that argument"),
        (lambda g: (g, {"b": g}), ob.AutogradError, "gradient of 'pair' is not nested"),
        (lambda g: (g.sum(), None), ob.ShapeError, r"of 'x' is float64\[\], but 'x' is float64\[3"),
        (lambda g: (g, {"a": g.astype("float32")}), ob.DtypeError, r"pair\[.*a.*\]. is float32"),
        (lambda g: (g * g[g > 0].sum(), None), ob.DataDependentError, "in a backward function"),
        (None, ob.AutogradError, "must return its result and a backward function"),
    ],
)
def test_a_wrong_gradient_is_refused(run, backward, error, message):
    function = ob.custom_gradient(lambda x, pair: (x + pair["a"], backward))
    with pytest.raises(error, match=message) as caught:
        run(lambda x: [ob.grad(function(x, {"a": x}).sum(), x)], X)
    assert "test_custom_gradient.py" in str(caught.value)


def test_the_backward_function_assigns_no_blob(ws, run):
    function = ob.custom_gradient(lambda x: (x, lambda g: ws.__setitem__("seen", g)))
    with pytest.raises(ob.AutogradError, match="cannot assign the blob 'seen'"):
        run(lambda x: [function(x)], X)


@pytest.mark.parametrize("way", [plainly, scanned, repeated, chosen, recomputed])
def test_under_vmap_both_ways_round_it_equals_pytorch(run, way):
    torch = servers.need_module("torch")
    func, xs = torch.func, np.stack([X, X / 2, 2 * X])

    def their_loss(x, w):
        return (plainly(bent_sine_in_torch(torch), x, w) ** 2).sum()

    def loss(x, w):
        return (way(ob.custom_gradient(bent_sine), x, w) ** 2).sum()

    def both(xs, w):
        inside = ob.vmap(lambda x: ob.grad(loss(x, w), w))(xs)
        outside = ob.grad(ob.vmap(loss, (0, None))(xs, w).sum(), w)
        return inside, outside, ob.grad((outside**2).sum(), xs), ob.grad((inside**2).sum(), xs)

    each, given = func.vmap(func.grad(their_loss, 1), (0, None)), [*map(torch.tensor, (xs, W))]
    inside = each(*given)
    of_outside = func.grad(lambda *args: (each(*args).sum(0) ** 2).sum())(*given)
    of_inside = func.grad(lambda *args: (each(*args) ** 2).sum())(*given)
    for pair in zip(run(both, xs, W), [inside, inside.sum(0), of_outside, of_inside], strict=True):
        close(*pair)


def test_each_example_clips_its_own_gradient_of_a_shared_argument(run):
    def gradient(w, limits):
        return [ob.grad((ob.vmap(lambda limit: clipped(w, limit))(limits) * W).sum(), w)]

    close(run(gradient, X, np.array([0.5, 1.0]))[0], W.clip(-0.5, 0.5) + W.clip(-1, 1))


@pytest.mark.parametrize("way", [plainly, scanned, repeated, chosen, recomputed])
def test_a_gradient_that_is_not_linear_gets_the_whole_of_each_example(ws, way):
    def backwards(x):
        h = x * W
        outer = (2 * h * W).clip(-1, 1)
        return outer * h + (outer * W).clip(-1, 1) * x

    def loss(x, w):
        return (way(clipped, x, w) ** 2).sum()

    @ws.function
    def both(xs, w):
        inside = ob.vmap(lambda x: ob.grad(loss(x, w), w))(xs)
        return inside, ob.grad(ob.vmap(loss, (0, None))(xs, w).sum(), w)

    inside, outside = both(xs := np.stack([X, X / 9, X / 3]), W)
    close(inside, backwards(xs))
    close(outside, backwards(xs).sum(0))
