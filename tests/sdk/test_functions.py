import collections
import concurrent.futures
import inspect

import numpy as np
import pytest

import outboard as ob

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def counting(ws, body):
    """A function, and a list that grows each time that it is traced."""
    traces = []
    return ws.function(lambda *a, **k: traces.append(1) or body(*a, **k)), traces


def test_a_training_step_matches_numpy(ws):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(32, 64)).astype(np.float32), rng.integers(10, size=32)
    ws.feed("w", np.zeros((64, 10), np.float32))

    @ws.function
    def step(x, labels):
        w = ws["w"]
        loss = ob.cross_entropy(x @ w, labels)
        (dw,) = ob.grad(loss, [w])
        ws["w"] = w - 0.1 * dw
        return loss

    w = np.zeros((64, 10))
    for loss in [step(x, labels), *step.map([(x, labels)] * 4)]:
        p = np.exp(x @ w)
        p /= p.sum(axis=1, keepdims=True)
        assert loss == pytest.approx(-np.log(p[range(32), labels]).mean(), rel=1e-5)
        w -= 0.1 * x.T @ (p - np.eye(10)[labels]) / 32
    np.testing.assert_allclose(ws.fetch("w"), w, atol=1e-6)


def test_floats_are_fed_and_other_scalars_are_static(ws):
    scale, traces = counting(ws, lambda x, by: x * by)
    for by in (0.5, 2.0, np.float64(3), float("inf"), np.float64(4)):
        np.testing.assert_array_equal(scale(X + 1, by), (X + 1) * float(by), strict=True)
    assert len(traces) == 2  # an np.float64 promotes in its own way
    assert [scale(np.array(True), by).dtype for by in (1, True, 1)] == [np.int64, bool, np.int64]
    assert len(traces) == 4


def test_a_float_argument_keeps_its_precision_until_it_meets_a_tensor(ws):
    scaled = ws.function(lambda x, beta: x * (1 - beta))
    assert scaled(np.ones(()), 0.999999999) == 1 - 0.999999999
    assert scaled(np.ones((), np.float16), 0.5).dtype == np.float16
    assert ws.function(lambda beta: beta)(0.5).dtype == np.float32


def test_float64_comes_only_from_float64_arrays(ws):
    @ws.function
    def results(x, mask):
        return x / np.sqrt(64), x / mask.sum(), x * [0.5, 1, 2], mask.mean(), x * np.ones(3)

    assert [y.dtype for y in results(X, X > 1)] == [np.float32] * 4 + [np.float64]


def test_a_new_shape_or_dtype_traces_again(ws):
    rows, traces = counting(ws, lambda x: x.sum(0) / x.shape[0])
    for x in (X, X + 1, X.T, X.astype(">f4"), X.astype(np.float64)):
        np.testing.assert_allclose(rows(x), x.mean(0))
    assert len(traces) == 3


def test_a_blob_that_another_client_reshapes_traces_again(ws, server):
    size, traces = counting(ws, lambda: ws["w"].sum() / ws["w"].size)
    with ob.connect(server.address, server.token) as other:
        for w in (X, X + 1, X[0], X[0].astype(np.float16)):
            other.workspace(ws.name).feed("w", w)
            assert (size(), size().dtype) == (w.mean(), w.dtype)
    assert len(traces) == 3


def test_arguments_and_results_nest(ws):
    Pair = collections.namedtuple("Pair", "low high")

    @ws.function
    def bounds(batch, *, axis, names=("a", "b")):
        x = batch["x"] + batch["more"][0]
        return {names[0]: Pair(x.min(axis), x.max(axis)), "rest": [None, "text", x.shape]}

    result = bounds({"x": X, "more": [X]}, axis=1)
    np.testing.assert_array_equal(result["a"].high, [4, 10])
    assert result["rest"] == [None, "text", (2, 3)]


def test_a_function_is_inlined_into_another(ws):
    square = ws.function(lambda x: x * x)
    assert ws.function(lambda x: ob.grad(square(x), x))(np.float32(3)) == 6


def test_blobs_are_read_and_assigned_in_program_order(ws):
    ws.feed("a", X)
    ws.feed("b", -X)

    @ws.function
    def swap():
        before = ws["a"]
        ws["a"], ws["b"] = ws["b"], ws["a"]
        ws["new"] = ws["a"].T
        ws["a"] += 1
        return before, ob.grad((ws["a"] ** 2).sum(), ws["a"])

    before, gradient = swap()
    np.testing.assert_array_equal(before, X)
    np.testing.assert_array_equal(gradient, 2 * (1 - X))
    for name, value in {"a": 1 - X, "b": X, "new": -X.T}.items():
        np.testing.assert_array_equal(ws.fetch(name), value)


def test_a_captured_array_is_frozen_when_traced(ws):
    offset = np.ones(3, np.float32)

    @ws.function
    def shifted(x):
        y = x + offset
        offset[:] = 5
        return y + offset

    np.testing.assert_array_equal(shifted(X), X + 6)


def test_a_graph_with_a_10_mb_constant_runs(ws):
    table = np.random.default_rng(0).random((2_500, 1000), np.float32)
    np.testing.assert_array_equal(
        ws.function(lambda i: ob.take(table, i, 0))([7, -1]), table[[7, -1]]
    )


def test_tracing_makes_no_round_trip_per_operator(ws, monkeypatch):
    sent = []
    describe = ws._remote.describe
    monkeypatch.setattr(
        ws._remote,
        "describe",
        lambda graph, *a: sent.append(len(graph.serialized)) or describe(graph, *a),
    )

    @ws.function
    def layers(x, ask):
        for _ in range(50):
            x = ob.tanh(x + x[:1]) * 2
            assert not ask or (x.T.shape, x.dtype, len(x)) == ((3, 2), np.float32, 2)
        return x

    layers(X, False)
    assert sent == []
    layers(X, True)
    assert len(sent) == 50
    assert max(sent) < 2 * sent[0]  # only what is new since the last question


def test_an_error_names_the_line(ws):
    ws.feed("w", np.zeros((128, 10), np.float32))
    line = inspect.currentframe().f_lineno + 1
    for body in (lambda x: x @ ws["w"], lambda x: (x @ ws["w"]).shape):
        with pytest.raises(ob.ShapeError) as raised:
            ws.function(body)(np.zeros((32, 64), np.float32))
        assert str(raised.value) == (
            f"MatMul at test_functions.py:{line}: "
            "cannot multiply float32[32, 64] (x) by float32[128, 10] (w): 64 != 128"
        )


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda ws, x: ws["wieght"], ob.BlobNotFoundError, "py:.*did you mean 'weight'"),
        (
            lambda ws, x: ws.__setitem__("weight", x * np.ones(3)),
            ob.DtypeError,
            "float32 to float64",
        ),
        (lambda ws, x: 1 if x.sum() > 0 else 0, ob.TracingError, "has no value yet"),
        (lambda ws, x: np.asarray(x), ob.TracingError, "has no value yet"),
        (lambda ws, x: x.__setitem__(0, 1), ob.TracingError, "in place"),
        (lambda ws, x: ws.feed("weight", X), ob.TracingError, "only once"),
        (lambda ws, x: ws.fetch("weight"), ob.TracingError, "only once"),
        (lambda ws, x: x[x > 0].shape, ob.DataDependentError, "depends on data"),
        (lambda ws, x: x + "text", ob.DtypeError, "not supported"),
        (lambda ws, x: x + None, ob.GraphError, "'b' is missing"),
        (lambda ws, x: x.sum(axis=1.5), ob.InvalidArgumentError, "must be an integer"),
        (lambda ws, x: ob.softmax(x, "last"), ob.GraphError, "must be int, not 'last'"),
        (lambda ws, x: ob.zeros((2**20, 2**20)) + x[0, 0], ob.OutOfMemoryError, "bytes"),
        (lambda ws, x: ob.zeros((2**40, 2**40)), ob.LimitError, "elements"),
    ],
)
def test_a_mistake_gets_a_typed_error_and_changes_nothing(ws, body, error, message):
    ws.feed("weight", X)

    @ws.function
    def mistaken(x):
        ws["other"] = ws["weight"] + 1
        return body(ws, x)

    with pytest.raises(error, match=message):
        mistaken(X)
    assert list(ws.blobs()) == ["weight"]
    np.testing.assert_array_equal(ws.fetch("weight"), X, strict=True)


def test_tensors_and_blobs_stay_in_their_function_and_workspace(ws, client):
    escaped = []
    ws.function(escaped.append)(X)
    with pytest.raises(ob.TracingError, match="another traced function"):
        ws.function(lambda: escaped[0] + 1)()
    with pytest.raises(ob.TracingError, match="can only read the blobs"):
        client.workspace("elsewhere").function(lambda: ws.__setitem__("w", X))()


def test_wrong_arguments_are_named(ws):
    double = ws.function(lambda x: 2 * x)
    with pytest.raises(ob.InvalidArgumentError, match="missing a required argument: 'x'"):
        double()
    with pytest.raises(ob.DtypeError, match="an argument of type set"):
        double({1, 2})


def test_a_function_outlives_its_workspace_being_made_again(ws, client):
    double = ws.function(lambda x: 2 * x)
    double(X)
    client.delete_workspace(ws.name)
    with pytest.raises(ob.WorkspaceNotFoundError):
        double(X)
    client.workspace(ws.name)
    np.testing.assert_array_equal(double(X), 2 * X)


def test_threads_share_a_client(ws):
    ws.feed("count", 0)

    @ws.function
    def count(echo):
        ws["count"] += 1
        return ws["count"], echo

    def work(thread):
        mine = np.full(thread, thread)
        results = [count(mine) for _ in range(25)]
        assert all(np.array_equal(echo, mine) for _, echo in results)
        return [int(number) for number, _ in results]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        seen = [number for numbers in threads.map(work, range(8)) for number in numbers]
    assert sorted(seen) == list(range(1, 201))
