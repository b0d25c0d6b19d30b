import numpy as np
import pytest

import outboard as ob

X = np.array([[[2.0, 2, -2], [3, 0.3, 3]], [[2, -8, 2], [3.1, 3.7, 3]]])
L1_NORMS = np.array([10.1, 14, 10])


def with_gradient(ws, axis):
    @ws.function
    def run(x, p, max_norm):
        y = ob.renorm(x, p, axis, max_norm)
        return y, ob.grad(y.mean(), x)

    return run


@pytest.mark.parametrize("axis", [2, -1])
def test_values_and_gradient(ws, axis):
    y, gradient = with_gradient(ws, axis)(X, 1.0, 2.05)
    np.testing.assert_allclose(y, X * 2.05 / L1_NORMS, rtol=1e-5)
    expected = 2.05 / L1_NORMS * (1 - np.sign(X) * X.sum((0, 1)) / L1_NORMS) / X.size
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-16)


@pytest.mark.parametrize("axis", [8, -4])
def test_an_axis_out_of_range_is_refused(ws, axis):
    with pytest.raises(ob.ShapeError, match=f"axis {axis} is out of range"):
        with_gradient(ws, axis)(X, 1.0, 2.05)


@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 3, 0), (0, 0, 0)])
def test_empty_tensors(ws, shape):
    y, gradient = with_gradient(ws, 2)(np.zeros(shape), 1.0, 2.05)
    assert y.shape == gradient.shape == shape


def test_one_function_takes_any_batch_size_and_order(ws):
    run = ws.function(lambda x, p, max_norm: ob.renorm(x, p, 1, max_norm))
    for batch, p in [(1, 1.0), (4, 2.5), (4, np.inf), (4, 200.0)]:
        y = run(np.full((batch, 2), 9, np.float32), p, 2.0)
        assert y.dtype == np.float32
        np.testing.assert_allclose(y, np.full((batch, 2), 2 / batch ** (1 / p)), rtol=1e-6)
    with pytest.raises(ob.InvalidArgumentError, match="p must be above 0, not -1"):
        run(y, -1.0, 2.0)


@pytest.mark.parametrize("p", [0.01, 0.5, 1.0, 2.0, np.inf])
def test_zeros_have_finite_gradients(ws, p):
    x = np.array([[0, 4], [0, 0.5], [0, 0], [1e-44, 0]], np.float32)
    y, gradient = with_gradient(ws, 0)(x, p, 1.0)
    np.testing.assert_allclose(y[:3], [[0, 1], [0, 0.5], [0, 0]], rtol=1e-6)
    np.testing.assert_allclose(gradient * x.size, [[0.25, 0], *[[1, 1]] * 3], atol=1e-6)


@pytest.mark.parametrize("max_norm", [5.0, np.inf])
def test_a_slice_that_does_not_exceed_the_limit_is_untouched(ws, max_norm):
    y, gradient = with_gradient(ws, 0)(np.array([[3.0, 4.0]]), 2.0, max_norm)
    assert (y.tolist(), gradient.tolist()) == ([[3, 4]], [[0.5, 0.5]])
