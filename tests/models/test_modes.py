"""`training=`, and the running statistics of batch norm, in files of no particular exporter."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import outboard as ob
from support.onnx_models import normal, parse

X = normal(8, 3) + 5
ONES, ZEROS = np.ones(3, np.float32), np.zeros(3, np.float32)
WEIGHTS = {"g": ONES, "b": ZEROS, "mean": ZEROS, "var": ONES}
STANDARDIZED = (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5)
NORMS = {
    "off": (21, "y = BatchNormalization<momentum=0.5>(x, g, b, mean, var)"),
    "on": (21, "y, m, v = BatchNormalization<momentum=0.5, training_mode=1>(x, g, b, mean, var)"),
    "old off": (11, "y = BatchNormalization<momentum=0.5>(x, g, b, mean, var)"),
    "old on": (11, "y, m, v, s, t = BatchNormalization<momentum=0.5>(x, g, b, mean, var)"),
}


def load_norm(load, kind):
    opset, node = NORMS[kind]
    return load(f"m (float[n, 3] x) => (y) {{ {node} }}", opset, **WEIGHTS)


@pytest.mark.parametrize("training", [None, False, True])
@pytest.mark.parametrize("kind", NORMS)
def test_the_call_or_else_the_file_decides(ws, load, kind, training):
    model = load_norm(load, kind)
    assert model.parameters == ["m/g", "m/b"]
    y = model(X, training=training)["y"]
    is_on = kind.endswith("on") if training is None else training
    assert_allclose(y, STANDARDIZED if is_on else X, atol=1e-4)
    assert_allclose(ws.fetch("m/mean"), X.mean(0) / 2 if is_on else ZEROS, rtol=1e-5)
    assert_allclose(ws.fetch("m/var"), (1 + X.var(0)) / 2 if is_on else ONES, rtol=1e-5)


def test_an_eager_step_moves_the_statistics_once_and_an_export_has_them(ws, load, tmp_path):
    model = load_norm(load, "off")
    ob.optim.SGD(ws, model.parameters, lr=0.1).minimize(
        model(ws.tensor(X), training=True)["y"].sum()
    )
    model.export(tmp_path / "tuned.onnx")
    stored = onnx.load(tmp_path / "tuned.onnx").graph.initializer
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in stored}
    assert_allclose(stored["mean"], X.mean(0) / 2, rtol=1e-5)
    assert_allclose(stored["b"], ZEROS - 0.8, rtol=1e-5)


def test_a_batch_norm_in_a_loop_counts_every_trip(ws, load):
    model = load(
        f"""m (int64 n, float[8, 3] x) => (ys) {{
            ys = Loop(n, "") <body = f (int64 i, bool c) => (bool d, float[8, 3] y) {{
                d = Identity(c)
                {NORMS["off"][1]}
            }}>
        }}""",
        **WEIGHTS,
    )
    model(0, X, training=True)
    model(2, X, training=True)
    assert_allclose(ws.fetch("m/mean"), 0.75 * X.mean(0), rtol=1e-5)


def test_statistics_that_a_tool_has_merged_with_weights_move_alone(ws, load):
    model = load(
        "m (float[n, 3] x) => (y) { y = BatchNormalization(x, ones, zeros, zeros, ones) }",
        ones=ONES,
        zeros=ZEROS,
    )
    model(X, training=True)
    assert model.parameters == ["m/ones", "m/zeros"]
    assert_array_equal(ws.fetch("m/zeros"), ZEROS)
    assert_allclose(model(X)["y"], (X - 0.1 * X.mean(0)) / np.sqrt(0.9 + 0.1 * X.var(0)), atol=1e-4)


def test_an_empty_batch_spoils_no_statistic(ws, load):
    with pytest.raises(ob.ShapeError, match="for each channel"):
        load_norm(load, "off")(X[:0], training=True)
    assert_array_equal(ws.fetch("m/mean"), ZEROS)


@pytest.mark.parametrize(
    ("opset", "node", "is_on"),
    [
        (21, "Dropout(x, rate, on)", True),
        (21, "Dropout(x, rate, off)", False),
        (21, "Dropout(x, rate)", False),
        (11, "Dropout<ratio=0.75>(x)", False),
    ],
)
def test_dropout_is_switched(ws, load, opset, node, is_on):
    flags = {"rate": np.float32(0.75), "on": True, "off": False}
    model = load(f"m (float[n] x) => (y) {{ y = {node} }}", opset, **flags)
    ws.seed(0)
    for training, drops in [(None, is_on), (True, True), (False, False)]:
        y = model(np.ones(1000, np.float32), training=training)["y"]
        assert set(y.tolist()) == ({0, 4} if drops else {1})


def test_an_input_called_training_keeps_its_name(load):
    model = load(parse("m (float training) => (y) { y = Neg(training) }"))
    assert model(training=2.0)["y"] == -2


def test_training_takes_only_a_flag(load):
    with pytest.raises(ob.InvalidArgumentError, match="True, False or None"):
        load_norm(load, "off")(X, training="no")
