import numpy as np
import pytest

import outboard as ob
from outboard._src.tracing import trees

RNG = np.random.default_rng(0)
XS, W = RNG.normal(size=(5, 3)), RNG.normal(size=(3, 3))


@pytest.fixture(params=["graph", "eager"])
def run(request, ws):
    """Calls a function of tensors on arrays, one way or the other."""
    if request.param == "graph":
        return lambda body, *arrays: ws.function(body)(*arrays)

    def eagerly(body, *arrays):
        with ws:
            results = body(*(ws.tensor(x, requires_grad=True) for x in arrays))
        leaves, structure = trees.flatten(results)
        return trees.unflatten(structure, (x if x is None else np.asarray(x) for x in leaves))

    return eagerly


def python_scan(body, carry, xs):
    ys = []
    for row in xs:
        carry, y = body(carry, row)
        ys.append(y)
    return carry, ob.stack(ys)


@pytest.mark.parametrize("reverse", [False, True])
def test_carries_rows_and_results_may_be_nested(run, reverse):
    def body(carry, row):
        total = carry["total"] + row[0] * row[1]["scale"]
        return {"total": total, "trips": carry["trips"] + 1, "none": None}, [total, None]

    def sums(xs, scales):
        start = {"total": xs[0] * 0, "trips": 0, "none": None}
        return ob.scan(body, start, (xs, {"scale": scales}), reverse=reverse)

    last, (totals, nothing) = run(sums, XS, XS[:, 0])
    order = slice(None, None, -1 if reverse else 1)
    np.testing.assert_allclose(totals, (XS * XS[:, :1])[order].cumsum(0)[order])
    np.testing.assert_allclose(last["total"], (XS * XS[:, :1]).sum(0))
    assert (last["trips"], last["none"], nothing) == (5, None, None)


@pytest.mark.parametrize("length", [0, 1, 4])
def test_a_length_stands_in_for_rows_and_the_body_assigns_blobs(ws, run, length):
    ws.feed("trips", 0)

    def double(x, nothing):
        assert nothing is None
        ws["trips"] += 1
        return x * 2, x.astype(np.float32)

    last, ys = run(lambda x: ob.scan(double, x, length=length), W)
    np.testing.assert_array_equal(last, W * 2**length)
    np.testing.assert_array_equal(
        ys, np.float32(2 ** np.arange(length)[:, None, None] * W), strict=True
    )
    assert ws.fetch("trips") == length


def recurrence(scan):
    def loss(xs, w):
        def body(state, row):
            hidden, memory = state
            memory = ob.cond(row[0] > 0, lambda: memory * ob.sqrt(row[0]), lambda: memory + row)
            hidden = ob.tanh(hidden @ w + memory)
            return (hidden, memory), hidden * row

        return (scan(body, (w[0], w[1]), xs)[1] ** 2).sum()

    return loss


def test_gradients_of_two_orders_are_those_of_the_unrolled_loop(ws, run):
    def derivatives(loss):
        def compute(xs, w):
            firsts = ob.grad(loss(xs, w), [xs, w])
            return [*firsts, *ob.grad(sum((g * g).sum() for g in firsts), [xs, w])]

        return compute

    expected = ws.function(derivatives(recurrence(python_scan)))(XS, W)
    for got, want in zip(run(derivatives(recurrence(ob.scan)), XS, W), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12)


def test_gradients_agree_with_finite_differences(ws):
    ob.check_gradients(ws.function(recurrence(ob.scan)), XS, W)


def test_what_the_last_trip_computes_in_vain_does_not_spoil_a_gradient(run):
    def gradient(x):
        def body(state, _):
            position, step = state
            return (position + step, ob.sqrt(2 * x - position - step)), None

        return ob.grad(ob.scan(body, (x, x), length=1)[0][0], x)

    assert run(gradient, np.array(1.0)) == 2


def test_a_body_takes_gradients_within_its_trip_and_through_earlier_ones(run):
    def accumulated(xs, w):
        return ob.scan(lambda g, row: (g + ob.grad((row @ w).sum(), w), None), w * 0, xs)[0]

    def slopes(x):
        return ob.scan(lambda y, _: (y * x, ob.grad(y * x, x)), x, length=3)[1]

    np.testing.assert_allclose(run(accumulated, XS, W), np.tile(XS.sum(0)[:, None], 3))
    np.testing.assert_allclose(run(slopes, np.array(2.0)), [4, 12, 32])


def test_an_optimizer_leaves_alone_what_only_an_untaken_branch_uses(ws):
    for name in ("used", "unused"):
        ws.feed(name, np.ones(3))
    optimizer = ob.optim.SGD(ws, ["used", "unused"], lr=0.1, weight_decay=0.5)

    @ws.function
    def step(xs):
        def body(total, row):
            weights = ob.cond(row[0] > 99, lambda: ws["unused"] * 2, lambda: ws["used"] * 2)
            return total + weights @ row, None

        optimizer.minimize(ob.scan(body, xs[0, 0], xs)[0])

    step(XS)
    np.testing.assert_array_equal(ws.fetch("unused"), np.ones(3))
    np.testing.assert_allclose(ws.fetch("used"), 0.95 - 0.2 * XS.sum(0), rtol=1e-6)


def test_the_first_nan_is_named_in_a_trip_and_in_its_gradient(ws):
    def gradient(xs):
        with ob.find_nans():
            total = ob.scan(lambda total, x: (total + 0 * ob.sqrt(x), None), xs[0], xs)[0]
            return ob.grad(total, xs)

    for bad, where in [(-1.0, "result"), (0.0, "gradient")]:
        with pytest.raises(ob.CheckError, match=f"Sqrt at .* the first NaN is in its {where}"):
            ws.function(gradient)(np.array([1, bad, 4]))


def test_one_trace_serves_every_length(ws):
    traces = []
    sums = ws.function(lambda xs: traces.append(1) or ob.scan(lambda c, x: (c + x, c), xs[0], xs))
    for length in (2, 3, 4, 5):
        np.testing.assert_allclose(sums(XS[:length])[0], XS[0] + XS[:length].sum(0))
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("scan", "error", "message"),
    [
        (lambda x: ob.scan(lambda c, x: c, x, x), ob.TracingError, r"must return \(carry, y\)"),
        (lambda x: ob.scan(lambda c, x: ([c, c], x), x, x), ob.TracingError, "carry's nesting"),
        (lambda x: ob.scan(lambda c, x: (x, x), x, x), ob.ShapeError, r"\[5, 3\] into .*\[3\]"),
        (lambda x: ob.scan(lambda c, x: (c, x), x), ob.InvalidArgumentError, "or a length"),
        (lambda x: ob.scan(lambda c, x: (c, x), x, x[0, 0]), ob.ShapeError, "no rows"),
        (lambda x: ob.scan(lambda c, x: (c, x), x, (x, x.T)), ob.ShapeError, "extent|differ"),
        (lambda x: ob.scan(lambda c, x: (c, x), x, x, length=4), ob.ShapeError, "extent|differ"),
        (lambda x: ob.scan(x, x, x), ob.InvalidArgumentError, "needs a function"),
        (
            lambda xs: ob.scan(lambda c, _: (c, c), xs, length=-1),
            ob.InvalidArgumentError,
            "length cannot be negative: -1",
        ),
        (
            lambda xs: ob.scan(lambda c, x: (c, x), 0, xs, length=99),
            ob.ShapeError,
            "asks for 99 rows, but one of xs has",
        ),
    ],
)
def test_mistakes_are_explained(run, scan, error, message):
    with pytest.raises(error, match=message):
        run(scan, XS)
