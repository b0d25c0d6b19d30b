"""Straight-through gradients, in each form that ONNX Runtime's quantiser writes."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import outboard as ob
from support import servers
from support.onnx_models import normal, parse, save

X = normal(4, 2, 4, 4, seed=1)
FLOAT_MODEL = """m (float[4, 2, 4, 4] x) => (float[4, 5] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, kernel, bias)
    b = Reshape(a, shape)
    y = MatMul(b, w)
}"""


@pytest.fixture
def ws(cpu_ws):
    return cpu_ws


def value_and_gradient(ws, model, x):
    def both(x):
        y = model(x)["y"]
        return y, ob.grad((y * normal(*y.shape)).sum(), x)

    return ws.function(both)(x)


class Calibration:
    def __init__(self):
        self._batches = iter([{"x": 1.2 * X}])

    def get_next(self):
        return next(self._batches, None)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_the_gradient_is_close_to_the_float_models(ws, tmp_path, form):
    quantization = servers.need_module("onnxruntime.quantization")
    weights = {"kernel": normal(3, 2, 3, 3), "bias": normal(3), "w": normal(48, 5)}
    source = save(parse(FLOAT_MODEL, shape=[4, 48], **weights), tmp_path / "float.onnx")
    path = tmp_path / "m.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, per_channel=True)
    else:
        layout = quantization.QuantFormat[form]
        quantization.quantize_static(source, path, Calibration(), layout, per_channel=True)
    model = ws.load_onnx(path)
    assert model.parameters == (["m/bias"] if form == "dynamic" else [])
    y, gradient = value_and_gradient(ws, model, X)
    assert_array_equal(y, model(X)["y"])
    _, expected = value_and_gradient(ws, ws.load_onnx(source), X)
    assert np.linalg.norm(gradient - expected) < 0.02 * np.linalg.norm(expected)


BRANCHING_MODEL = """m (float[4, 2, 4, 4] x) => (float[4, 5] y) {
    gate = Sigmoid(x)
    gated = Mul(x, gate)
    leaky = LeakyRelu<alpha=0.9>(x)
    sum = Add(gated, leaky)
    chosen = Where(checkers, sum, x)
    both = Concat<axis=1>(chosen, gate)
    pooled = AveragePool<kernel_shape=[2, 2]>(both)
    means = GlobalAveragePool(pooled)
    rows = Flatten(means)
    logits = Gemm(rows, w, bias)
    y = Softmax(logits)
}"""


def test_gradients_pass_through_onnx_runtimes_own_operators(ws, tmp_path):
    quantization = servers.need_module("onnxruntime.quantization")
    weights = {"w": normal(4, 5), "bias": normal(5), "checkers": normal(4, 4) > 0}
    source, path = (
        save(parse(BRANCHING_MODEL, **weights), tmp_path / "float.onnx"),
        tmp_path / "m.onnx",
    )
    options = {"ForceQuantizeNoInputCheck": True}  # Without this, Where is left in floats.
    layout, unsigned = quantization.QuantFormat.QOperator, quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, path, Calibration(), layout, activation_type=unsigned, extra_options=options
    )
    assert sum(node.domain == "com.microsoft" for node in onnx.load(path).graph.node) == 10
    model = ws.load_onnx(path)
    y, gradient = value_and_gradient(ws, model, X)
    assert_array_equal(y, model(X)["y"])
    _, expected = value_and_gradient(ws, ws.load_onnx(source), X)
    assert np.linalg.norm(gradient - expected) < 0.05 * np.linalg.norm(expected)


def test_a_fake_quantised_weight_trains_as_in_pytorch(ws, load):
    """What saturates gets no gradient."""
    torch = servers.need_module("torch")
    w = np.float32([[0.013, -2], [0.5, 1.274], [1.276, -1.283]])
    model = load(
        """m (float[2, 2] x) => (y) {
            q = QuantizeLinear<axis=0>(w, scale, zero)
            turned = Transpose(q)
            d = DequantizeLinear<axis=1>(turned, scale, zero)
            y = MatMul(x, d)
        }""",
        w=w,
        scale=np.full(3, 0.01, np.float32),
        zero=np.zeros(3, np.int8),
    )
    assert model.parameters == ["m/w"]
    x = normal(2, 2)
    ours = ws.function(lambda: ob.grad((model(x)["y"] ** 2).sum(), ws["m/w"]))()
    weight = torch.tensor(w, requires_grad=True)
    rounded = torch.fake_quantize_per_tensor_affine(weight, 0.01, 0, -128, 127)
    ((torch.tensor(x) @ rounded.T) ** 2).sum().backward()
    assert_allclose(ours, weight.grad.numpy(), rtol=1e-5)
