"""What a profile says of a step, on each device."""

import inspect
import json

import numpy as np
import pytest

import outboard as ob
from support import onnx_models
from support.graphs import block, op, registered

X = np.linspace(-1, 1, 8 * 64, dtype=np.float32).reshape(8, 64)
W = onnx_models.normal(64, 32)


def line_of(function, text):
    lines, first = inspect.getsourcelines(inspect.unwrap(function))
    (offset,) = (offset for offset, line in enumerate(lines) if text in line)
    return f"test_steps.py:{first + offset}"


def by_place(profile):
    return {(row.operator, row.source): row for row in profile.rows()}


def operators(profile):
    return {row.operator: row for row in profile.rows("operator")}


@pytest.fixture
def train(ws):
    ws.feed("w", W)

    @ws.function
    def train(x, rate):
        hidden = x @ ws["w"]
        loss = ob.tanh(hidden).sum()
        dw = ob.grad(loss, ws["w"])
        ws["w"] = ws["w"] - rate * dw
        return loss

    return train


def test_work_is_shown_at_its_line_and_a_gradient_at_its_forward_line(ws, client, train):
    profile = train.profile(X, rate=0.1)
    rows = by_place(profile)
    product = rows["MatMul", line_of(train, "hidden =")]
    forward = operators(ws.function(lambda x: x @ ws["w"]).profile(X))["MatMul"]
    assert product.kernels > forward.kernels
    assert {("Tanh", line_of(train, "loss =")), ("Sub", line_of(train, "rate * dw"))} <= set(rows)
    assert line_of(train, "ob.grad") not in {row.source for row in rows.values()}
    assert (profile.name, profile.device, profile.stretches) == ("train", client.device, 1)
    assert (profile.sent_bytes, profile.received_bytes) == (X.nbytes + 8, 4)
    assert profile.peak_bytes >= W.nbytes
    assert min(profile.seconds.wire, profile.seconds.host, profile.seconds.device) > 0


@pytest.mark.parametrize(("by", "name"), [("operator", "operator"), ("line", "source")])
def test_groups_add_up_and_the_slowest_is_first(train, by, name):
    profile = train.profile(X, 0.1)
    groups = profile.rows(by)
    assert [row.seconds for row in groups] == sorted(row.seconds for row in groups)[::-1]
    assert {getattr(row, name) for row in groups} == {getattr(r, name) for r in profile.rows()}
    for group in groups:
        members = [row for row in profile.rows() if getattr(row, name) == getattr(group, name)]
        assert group.seconds == pytest.approx(sum(row.seconds for row in members))
        assert group.written_bytes == sum(row.written_bytes for row in members)


def test_it_changes_no_blob_and_no_random_stream(ws):
    def draws(profiled):
        @ws.function
        def draw():
            ws["sum"] = ws["sum"] + ob.random.normal((3,)) + ob.random.uniform((3,), seed=5)
            ws["new"] = ws["sum"]
            return ws["sum"]

        ws.seed(1)
        ws.feed("sum", np.zeros(3, np.float32))
        for _ in range(3):
            if profiled:
                before = ws.blobs()
                draw.profile()
                assert ws.blobs() == before
            yield draw()

    np.testing.assert_array_equal(list(draws(True)), list(draws(False)))


def test_tracing_and_compiling_are_reported_apart_and_once(ws):
    function = ws.function(lambda x: ob.exp(x) * 7919)
    cold, warm = function.profile(X), function.profile(X)
    assert min(cold.trace_seconds, cold.compile_seconds) > 0
    assert (warm.trace_seconds, warm.compile_seconds) == (0, 0)
    assert ("to compile" in str(cold), "to compile" in str(warm)) == (True, False)


def test_only_the_branch_taken_is_shown(ws):
    choose = ws.function(lambda x: ob.cond(x.sum() > 0, ob.exp, ob.sin, x))
    for x, taken in ((X + 1, "Exp"), (X - 1, "Sin")):
        profile = choose.profile(x)
        assert operators(profile).keys() & {"Exp", "Sin"} == {taken}
        assert profile.stretches == 2


def test_the_work_before_and_after_a_mask_is_shown(ws):
    profile = ws.function(lambda x: ob.exp(x[x > 0])).profile(X)
    assert {"Greater", "Exp"} <= operators(profile).keys()
    assert (profile.stretches, profile.received_bytes) == (2, X[X > 0].nbytes)


def test_the_trips_of_a_loop_add_up_in_one_row(ws):
    @ws.function
    def repeat(x, trips):
        return ob.while_loop(lambda n, x: n > 0, lambda n, x: (n - 1, ob.tanh(x)), (trips, x))

    few, many = (repeat.profile(X, np.int64(trips)) for trips in (3, 12))
    assert operators(many)["Tanh"].kernels == 4 * operators(few)["Tanh"].kernels
    assert by_place(few).keys() == by_place(many).keys()
    assert many.stretches == 1


def test_eager_arguments_and_their_results_stay_on_the_server(ws):
    enclosed = ws.tensor(W)
    profile = ws.function(lambda x: x @ enclosed).profile(ws.tensor(X, requires_grad=True))
    assert "MatMul" in operators(profile)
    assert (profile.sent_bytes, profile.received_bytes) == (0, 0)


def test_a_saved_function_keeps_its_lines(ws, train):
    train.save("saved", X, 0.1)
    profile = ws.load_function("saved").profile(X, 0.1)
    assert (profile.name, by_place(profile).keys()) == (
        "saved",
        by_place(train.profile(X, 0.1)).keys(),
    )


def test_a_model_is_shown_by_node(ws, tmp_path):
    model = ws.load_onnx(onnx_models.save(onnx_models.dense(), tmp_path / "dense.onnx"))
    profile = model.profile(x=X)
    assert {("MatMul", "product"), ("Add", "sum"), ("Tanh", "y")} <= by_place(profile).keys()
    assert profile.name == "dense"
    with pytest.raises(ob.ShapeError, match="the model 'dense' got"):
        model.profile(x=X.T)


def test_it_traces_again_when_a_blob_changes_shape(ws, train):
    narrow = train.profile(X, 0.1)
    ws.feed("w", np.tile(W, 16))
    assert narrow.peak_bytes < 16 * W.nbytes <= train.profile(X, 0.1).peak_bytes


def test_its_data_is_plain(train):
    profile = train.profile(X, 0.1)
    data = json.loads(json.dumps(profile.as_dict()))
    assert data == profile.as_dict()
    assert sum(data["seconds"].values()) == profile.seconds.total
    assert [tuple(row.values()) for row in data["rows"]] == profile.rows()


def test_a_step_that_would_fail_raises_its_error(ws):
    with pytest.raises(ob.IndexOutOfRangeError, match=r"at test_steps\.py"):
        ws.function(lambda x, i: x[i]).profile(X, np.int64(8))


def test_misuse_is_named(ws, train, tmp_path):
    with pytest.raises(ob.TracingError, match="profile cannot be used inside"):
        ws.function(lambda x: train.profile(x, 0.1))(X)
    profile = train.profile(X, 0.1)
    with pytest.raises(ob.InvalidArgumentError, match="by must be"):
        profile.rows("file")
    with pytest.raises(ob.InvalidArgumentError, match="limit must be"):
        profile.table(limit=-1)
    with pytest.raises(ob.InvalidArgumentError, match="cannot write"):
        profile.save(tmp_path / "missing" / "trace.json")
    with pytest.raises(ob.InvalidArgumentError, match="no repeats"):
        registered(ws, block("x", [op("y", "Neg", "x")], "y"))(X, profile={}, repeats=2)
