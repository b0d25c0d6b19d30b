import numpy as np
import pytest

import outboard as ob


@pytest.fixture(params=["graph", "eager"])
def run(request, ws):
    """Calls a function of tensors on arrays, one way or the other."""
    if request.param == "graph":
        return lambda body, *arrays: ws.function(body)(*arrays)

    def eagerly(body, *arrays):
        with ws:
            return [
                np.asarray(y) for y in body(*(ws.tensor(x, requires_grad=True) for x in arrays))
            ]

    return eagerly


def test_only_the_branch_taken_runs_and_has_a_gradient(run):
    def body(x, y):
        z = ob.cond(x > 0, lambda a: {"z": ob.log(a) * y}, lambda a: {"z": a * a}, x)["z"]
        assert (z.shape, z.dtype) == ((), np.float64)
        return z, *ob.grad(z, [x, y])

    assert list(run(body, np.array(2.0), np.array(3.0))) == pytest.approx(
        [3 * np.log(2), 1.5, np.log(2)]
    )
    assert list(run(body, np.array(-2.0), np.array(3.0))) == [4, -4, 0]


def test_a_loop_is_differentiable_twice(run):
    def newton(a):
        def improve(root, trips):
            assert root.shape == ()
            return (root + a / root) / 2, trips + 1

        root, _ = ob.while_loop(lambda root, _: abs(root * root - a) > 1e-13, improve, (a, 0))
        slope = ob.grad(root, a)
        return root, slope, ob.grad(slope, a)

    assert list(run(newton, np.array(4.0))) == pytest.approx([2, 1 / 4, -1 / 32])


def test_loops_and_branches_nest(ws):
    @ws.function
    def collatz(n):
        def step(state):
            n = state["n"]
            n = ob.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)
            return {"n": n, "steps": state["steps"] + 1}

        steps = ob.while_loop(lambda state: state["n"] > 1, step, {"n": n, "steps": 0})["steps"]
        return steps, steps.dtype.name

    assert [collatz(np.int32(n)) for n in (27, 1, 6)] == [
        (111, "int64"),
        (0, "int64"),
        (8, "int64"),
    ]


def test_blobs_are_assigned_in_branches_and_loops(ws):
    for name in ("total", "evens", "last", "step"):
        ws.feed(name, int(name == "step"))

    def count_even():
        ws["evens"] += 1

    def add(n):
        ws["total"] += n
        ws["last"] = n
        ob.cond(n % 2 == 0, count_even)
        return n + ws["step"]

    @ws.function
    def until(limit):
        ob.while_loop(lambda _: ws["total"] < limit, add, 1)
        return ws["total"].reshape(ws["total"].shape)

    assert until(np.int64(14)) == 15
    assert until(np.int64(0)) == 15
    assert [ws.fetch(name) for name in ("total", "evens", "last")] == [15, 2, 5]


def test_each_trip_draws_anew_and_gradients_use_those_draws(ws):
    @ws.function
    def walk(x):
        def scale(trip, y):
            return trip + 1, y * (1 + ob.random.uniform(3))

        y = ob.while_loop(lambda trip, _: trip < 80, scale, (0, x))[1]
        return y, ob.grad(y.sum(), x)

    y, gradient = walk(np.ones(3))
    np.testing.assert_allclose(gradient, y)
    assert (np.abs(np.log(y) / 80 - (2 * np.log(2) - 1)) < 0.15).all()


def escaping(x):
    inner = []
    ob.cond(x > 0, lambda: inner.append(-x))
    return inner[0]


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda x: x if x > 0 else -x, ob.TracingError, "ob.cond, ob.while_loop"),
        (escaping, ob.TracingError, "only in a branch"),
        (lambda x: ob.cond(x > 0, lambda: x, lambda: (x, x)), ob.TracingError, "not nested alike"),
        (lambda x: ob.cond(x > 0, lambda: x, lambda: x[None]).shape, ob.DataDependentError, "path"),
        (lambda x: ob.cond(ob.ones(2) > x, lambda: x, lambda: x), ob.ShapeError, "one element"),
        (
            lambda x: ob.while_loop(lambda y: y < 9, lambda y: y + x, 0),
            ob.ShapeError,
            "int64.* into float32",
        ),
        (lambda x: ob.while_loop(lambda y: y < 9, lambda y: [y, y], x), ob.TracingError, "nesting"),
        (lambda x: ob.while_loop(lambda y: y > 0, lambda y: y, x), ob.DeadlineError, "did not end"),
    ],
)
def test_mistakes_are_explained(ws, body, error, message):
    with pytest.raises(error, match=message):
        ws.function(body, timeout=3)(np.float32(1))


def test_a_body_cannot_change_a_shape_that_depends_on_data(ws):
    def drop_least(x):
        return x[x > x.min()] / len(x)

    shrink = ws.function(lambda x: ob.while_loop(lambda x: x.sum() > 1, drop_least, x))
    with pytest.raises(ob.CheckError, match="changes the state's shape"):
        shrink(np.float32([1, 2, 3]))
    add = ws.function(lambda x: ob.while_loop(lambda s: s < 9, lambda s: s + x[x > 1].sum(), 0.0))
    assert add(np.float32([1, 2, 3])) == 10


def test_a_gradient_by_a_blob_that_may_have_changed_is_refused(ws):
    ws.feed("w", np.float32([1, 2]))

    def descend(loss):
        ws["w"] -= ob.grad(loss, ws["w"])
        return True

    def after_a_branch(loss):
        ob.cond(loss > 9, lambda: ws.__setitem__("w", -ws["w"]))
        descend(loss)

    def in_a_loop(loss):
        ob.while_loop(lambda is_done: ~is_done, lambda _: descend(loss), False)

    for misuse in (after_a_branch, in_a_loop):
        with pytest.raises(ob.AutogradError, match="'w' may have been assigned"):
            ws.function(lambda misuse=misuse: misuse(ws["w"].sum()))()


def test_a_branch_must_be_a_function(ws):
    with pytest.raises(ob.InvalidArgumentError, match="lambda: x"):
        ws.function(lambda x: ob.cond(x > 0, x, -x))(1.0)
