from unittest import mock

import numpy as np
import pytest

import outboard as ob
from outboard._src.tracing.specs import Specs
from outboard_protocol.v1.graph_pb2 import Graph

X = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture
def theirs(ws, server):
    """The same workspace, as another client has it."""
    with ob.connect(server.address, server.token) as other:
        yield other.workspace(ws.name)


def test_another_client_calls_a_saved_function(ws, theirs):
    ws.feed("total", np.zeros(3, np.float32))
    offset = ws.tensor(X[0])

    @ws.function
    def accumulate(batch, rate, *, negate):
        ws["total"] += rate * batch["x"].sum(0) + offset
        return {"total": -ws["total"] if negate else ws["total"], (1, 2): ["note", None]}

    accumulate.save("accumulate", {"x": X}, 1.0, negate=True)
    assert (theirs.functions(), ws.fetch("total").any()) == (["accumulate"], False)
    loaded = theirs.load_function("accumulate")
    result = loaded({"x": X[:1]}, negate=True, rate=0.5)
    assert (result["total"].tolist(), result[1, 2]) == ([-1.5, -3, -4.5], ["note", None])
    assert len(list(loaded.map([({"x": X}, 0, True)] * 2))) == 2
    assert ws.fetch("total").tolist() == [3.5, 7, 10.5]


def test_a_saved_function_nests_and_differentiates(ws, theirs):
    ws.feed("w", 2.0)

    @ws.function
    def grow(x):
        ws["w"] += 1
        return ob.while_loop(lambda y: y < 10, lambda y: y * ws["w"], x)

    grow.save("grow", np.float32(1))
    loaded = theirs.load_function("grow")

    @theirs.function
    def outer(x):
        before = theirs["w"]
        return ob.grad(loaded(x), [x, before]), theirs["w"]

    assert outer(np.float32(2)) == ([9, 12], 3)


def test_a_call_that_does_not_fit_what_was_saved_is_refused(ws):
    ws.function(lambda x, axis: x.sum(axis) / x.shape[axis]).save("mean", X, 0)
    mean = ws.load_function("mean")
    assert mean(X, 0).tolist() == [2.5, 3.5, 4.5]
    for arguments, message in [
        ((X[:1], 0), r"x as float32\[2, 3\], not float32\[1, 3\]"),
        ((X.astype(int), 0), "not int64"),
        ((X, 1), "axis=0, not 1"),
        ((X, X), "another kind of axis"),
        ((X,), r"takes \(x, axis\)"),
    ]:
        with pytest.raises(ob.InvalidArgumentError, match=message):
            mean(*arguments)
    with pytest.raises(ob.FunctionNotFoundError, match="did you mean 'mean'"):
        ws.load_function("means")
    ws.delete_function("mean")
    assert ws.functions() == []


@pytest.mark.parametrize("tf32", [False, True])
def test_a_loaded_function_keeps_its_tf32_setting(ws, tf32):
    x = np.ones((2, 2), np.float32)
    ws.function(lambda x: x @ x, tf32=tf32).save("square", x)
    loaded = ws.load_function("square")
    loaded(x)
    ((traced,),) = loaded._traces._traces.values()
    assert Graph.FromString(traced.encoded.serialized).tf32 is tf32


def test_no_attribute_of_a_callable_overrides_its_tf32_setting(ws):
    step = ws.function(mock.Mock(side_effect=lambda x: x + 1), tf32=True)
    assert step(np.ones(1, np.float32)) == 2
    ((traced,),) = step._traces._traces.values()
    assert Graph.FromString(traced.encoded.serialized).tf32


def test_a_loaded_function_asks_for_all_its_blobs_at_once(ws):
    def requests_for(count):
        names = [f"w{k}" for k in range(count)]
        for name in names:
            ws.feed(name, X)
        ws.function(lambda: sum(ws[name] for name in names)).save(f"total{count}")
        loaded = ws.load_function(f"total{count}")
        with mock.patch.object(Specs, "_ask", autospec=True, side_effect=Specs._ask) as ask:
            np.testing.assert_array_equal(loaded(), count * X)
        return ask.call_count

    assert requests_for(8) == requests_for(1)
