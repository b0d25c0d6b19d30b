"""Calls of a model, on arrays and inside functions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import outboard as ob
from support.onnx_models import dense, dense_output, normal

X = normal(3, 64, seed=9)


def test_it_describes_itself(load):
    model = load(dense())
    assert model.inputs == {"x": (np.float32, ("batch", 64))}
    assert repr(model) == "<Model 'm': (x: float32[batch, 64]) -> (y: float32[batch, 32])>"


def test_a_named_axis_takes_any_length(load):
    model = load(dense())
    for rows in (3, 1, 0):
        assert_allclose(model(X[:rows])["y"], dense_output(X[:rows]), atol=1e-5)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((), {"z": X}, ob.InvalidArgumentError, "has no input 'z' and needs 'x'"),
        ((X, X), {}, ob.InvalidArgumentError, "got 2 inputs"),
        ((X,), {"x": X}, ob.InvalidArgumentError, "got 'x' twice"),
        ((X.astype(np.float64),), {}, ob.DtypeError, r"got float64\[3, 64\] for 'x'"),
        ((X[0],), {}, ob.ShapeError, r"got float32\[64\] for 'x'"),
        ((X[:, :5],), {}, ob.ShapeError, r"got float32\[3, 5\] for 'x'"),
    ],
)
def test_wrong_inputs_show_what_it_takes(ws, load, traced, args, kwargs, error, message):
    model = load(dense())
    call = ws.function(lambda *args, **kwargs: model(*args, **kwargs)) if traced else model
    with pytest.raises(error, match=rf"{message}; it takes \(x: float32\[batch, 64\]\)"):
        call(*args, **kwargs)


def test_python_numbers_take_the_dtype_only_if_they_fit(load):
    model = load("m (int8[n] x) => (y) { y = Identity(x) }")
    assert model([1, 2])["y"].dtype == np.int8
    for misfit in ([300], [1.5]):
        with pytest.raises(ob.DtypeError):
            model(misfit)


def test_gradients_reach_weights_and_inputs(ws, load):
    model = load(dense())

    @ws.function
    def gradients(x):
        return ob.grad(model(x=x)["y"].sum(), [x, ws["m/w"], ws["m/b"]])

    inner = 1 - dense_output(X) ** 2
    expected = inner @ ws.fetch("m/w").T, X.T @ inner, inner.sum(0)
    for got, wanted in zip(gradients(X), expected, strict=True):
        assert_allclose(got, wanted, atol=1e-4)


def test_calls_see_what_training_has_changed(ws, load):
    model = load(dense())

    @ws.function
    def step(x):
        weights = [ws[name] for name in model.parameters]
        loss = (model(x)["y"] ** 2).mean()
        for name, weight, slope in zip(
            model.parameters, weights, ob.grad(loss, weights), strict=True
        ):
            ws[name] = weight - 0.5 * slope
        return loss

    before = (model(X)["y"] ** 2).mean()
    losses = [step(X) for _ in range(5)]
    assert losses[0] == pytest.approx(before, rel=1e-5)
    assert (model(X)["y"] ** 2).mean() < losses[-1] < losses[0]


def test_eager_tensors_give_tensors_with_gradients(ws, load):
    model, x = load(dense()), ws.tensor(X, requires_grad=True)
    y = model(x=x)["y"]
    y.sum().backward()
    assert_allclose(np.asarray(y), dense_output(X), atol=1e-5)
    expected = (1 - dense_output(X) ** 2) @ ws.fetch("m/w").T
    assert_allclose(np.asarray(x.grad), expected, atol=1e-4)


@pytest.mark.parametrize("traced", [False, True])
def test_an_optimizer_trains_it(ws, load, traced):
    model, before = load(dense()), normal(32, seed=1)
    optimizer = ob.optim.SGD(ws, model.parameters, lr=0.1)

    def step(x):
        optimizer.minimize(model(x)["y"].sum())

    ws.function(step)(X) if traced else step(ws.tensor(X))
    assert_allclose(ws.fetch("m/b"), before - 0.1 * (1 - dense_output(X) ** 2).sum(0), atol=1e-5)


def test_autocast_reaches_inside(ws, load):
    model = load(dense())

    @ws.function
    def rounded(x):
        with ob.autocast("bfloat16"):
            return model(x)["y"]

    assert rounded(X).dtype == np.float32
    assert 1e-4 < np.abs(rounded(X) - dense_output(X)).max() < 0.05


def test_loading_inside_a_function_is_refused(ws, dense_file):
    with pytest.raises(ob.TracingError, match="only once"):
        ws.function(lambda: ws.load_onnx(dense_file))()
