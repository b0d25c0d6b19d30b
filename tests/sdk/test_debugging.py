import inspect
from xml.etree import ElementTree

import numpy as np
import pytest

import outboard as ob

X = np.float32([[1, 2, 3], [4, 5, 6]])


def line_of(function, offset):
    return f"test_debugging.py:{inspect.getsourcelines(function)[1] + offset}"


def test_a_failed_check_keeps_the_weights_and_the_random_stream(ws):
    @ws.function
    def step(x):
        ws["w"] = ob.random.uniform(2) / x
        ob.check(x != 1, "never seen")
        ob.check(ob.isfinite(ws["w"]), "w is not finite")

    ws.seed(0)
    step(2.0)
    step(2.0)
    expected = ws.fetch("w")
    ws.seed(0)
    step(2.0)
    before = ws.fetch("w")
    with pytest.raises(ob.CheckError, match=r"Check at test_debugging.py:\d+: w is not finite"):
        step(0.0)
    np.testing.assert_array_equal(ws.fetch("w"), before)
    step(2.0)
    np.testing.assert_array_equal(ws.fetch("w"), expected)


def test_a_check_ends_a_loop(ws):
    def count(n):
        ob.check(n < 100, "diverged")
        return n + 1

    with pytest.raises(ob.CheckError, match="diverged"):
        ws.function(lambda: ob.while_loop(lambda n: n >= 0, count, 0))()


def test_the_first_nan_is_named(ws):
    def body(x):
        shifted = x - 2
        root = ob.sqrt(shifted)
        loss = (root * ob.log(shifted + 1)).sum()
        return ob.grad(loss, x)

    step = ws.function(body)
    assert np.isnan(step(X)).any()
    with ob.find_nans():
        assert np.isfinite(step(X + 2)).all()
        for x, message in [
            (X, f"Sqrt at {line_of(body, 2)}: the first NaN is in its result"),
            (X + 1, f"Sqrt at {line_of(body, 2)}: the first NaN is in its gradient"),
            (X * np.nan, "the argument x: the first NaN"),
        ]:
            with pytest.raises(ob.CheckError, match=message):
                step(x)
        with pytest.raises(ob.CheckError, match="Log"):
            ob.log(ws.tensor(-1.0))


def test_check_gradients_passes_what_is_right_and_changes_nothing(ws):
    ws.feed("calls", 0)

    @ws.function
    def noisy(x, labels, scale, power):
        ws["calls"] += 1
        y = ob.random.dropout(x**power, 0.3) * scale + ob.random.normal(3, seed=1)
        return ob.cross_entropy(y, labels), y

    assert ob.check_gradients(noisy, X / 3, np.array([0, 2]), 0.5, 2)
    assert ws.fetch("calls") == 0
    assert ob.check_gradients(ob.tanh, ws.tensor(X))


def test_check_gradients_finds_what_is_wrong(ws):
    with ws, pytest.raises(ob.CheckError, match=r"by inputs\[1\] gives a slope"):
        ob.check_gradients(lambda x, y: ob.softmax(x + y * y.detach()), X / 9, X / 9)


def test_autocast_rounds_products_and_keeps_weights_and_gradients_float32(ws):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in [(1, 4, 9), (2, 4, 1)])

    def products(x, w):
        y = ob.conv(x, w.requires_grad_())
        return y, w[..., 0] @ x, ob.grad(y.sum(), w)

    def rounded(array):
        return array.astype(ob.bfloat16).astype(np.float32)

    traced = ws.function(products)
    np.testing.assert_allclose(traced(x, w)[0], w[..., 0] @ x, rtol=1e-5, atol=1e-6)
    with ob.autocast("bfloat16"):
        results = traced(x, w), products(ws.tensor(x), ws.tensor(w))
    for convolved, multiplied, gradient in (map(np.asarray, result) for result in results):
        for y in (convolved, multiplied):
            np.testing.assert_array_equal(y, rounded(rounded(w[..., 0]) @ rounded(x)), strict=True)
        np.testing.assert_array_equal(
            gradient[0, :, 0], rounded(rounded(x).sum((0, 2))), strict=True
        )
    with pytest.raises(ob.DtypeError, match="autocast takes"):
        ob.autocast("int8")


def test_a_function_is_drawn(ws, tmp_path):
    ws.feed("<w> & \0", X.T)

    @ws.function
    def step(x):
        loss = ob.tanh(x @ ws["<w> & \0"] + 1).sum()
        ws["<w> & \0"] -= ob.grad(loss, ws["<w> & \0"])
        return loss

    drawing = step.draw(X)
    drawing.save(tmp_path / "step.svg")
    svg = ElementTree.parse(tmp_path / "step.svg")
    labels = [text.text for text in svg.iterfind(".//{*}text")]
    assert {
        "x",
        "MatMul",
        "Tanh",
        "Gradient",
        "'<w> & \\x00'",
        "blob, assigned",
        "result 0",
    } <= set(labels)
    assert len(svg.findall("{*}path")) == 11
    assert drawing._repr_svg_().startswith("<svg")
    np.testing.assert_array_equal(ws.fetch("<w> & \0"), X.T)
