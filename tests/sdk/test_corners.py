"""Arguments that are odd but legitimate, and mistakes that must not pass silently."""

import types

import numpy as np
import pytest
import scipy.special

import outboard as ob

X = np.float32([[1, 2, 4], [8, 1000, 2**29]])
ODD = np.float32([np.nan, np.inf, -np.inf, 1])


@pytest.mark.parametrize(
    "compute",
    [
        lambda m: m.full(2, [0.1, 0.2], np.float64),
        lambda m: m.split(m.asarray(X), np.array(3), 1)[1],
        lambda m: m.asarray(X)[: m.asarray(1)],
        lambda m: m.asarray([8 in m.asarray(X), 9 in m.asarray(X)]),
        lambda m: m.log2(m.asarray(2.0 ** np.arange(-40, 40), np.float32)),
        lambda m: m.nan_to_num(ODD),
        lambda m: m.nan_to_num(ODD, nan=2, posinf=3, neginf=-3),
        lambda m: m.nan_to_num(ODD.astype(np.float16)),
        lambda m: m.nan_to_num(np.int8([1])),
    ],
)
def test_as_in_numpy(ws, compute):
    with ws:
        np.testing.assert_array_equal(compute(ob).numpy(), compute(np), strict=True)


def test_the_logarithms_of_small_integers_are_float32(ws):
    """NumPy is no reference here: on some processors its log10 of 1000 is 3.0000002."""
    with ws:
        logarithms = ob.log10(ob.asarray([1, 10, 1000], np.int16)).numpy()
    np.testing.assert_array_equal(logarithms, np.float32([0, 1, 3]), strict=True)


def test_zeros_are_floats_unless_a_dtype_is_given(ws):
    with ws:
        assert (ob.zeros(2, None).dtype, ob.ones(2, bool).dtype) == (np.float32, bool)


def test_the_deviation_of_equal_numbers_has_a_gradient(ws):
    slope = ws.function(lambda x: ob.grad(x.std(1).sum(), x))(np.float32([[3, 3], [0, 2]]))
    assert slope.tolist() == [[0, 0], [-0.5, 0.5]]


def test_binary_cross_entropy(ws):
    logits, targets = np.float32([-200, 0, 2, 30, 200]), np.float32([1, 0.5, 0, 1, 0])
    x = ws.tensor(logits, requires_grad=True)
    expected = -targets * scipy.special.log_expit(logits)
    expected -= (1 - targets) * scipy.special.log_expit(-logits)
    losses = ob.binary_cross_entropy(x, targets, reduction="none")
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    ob.binary_cross_entropy(x, targets).backward()
    np.testing.assert_allclose(x.grad, (scipy.special.expit(logits) - targets) / 5, atol=1e-7)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, n: ob.full(2, 300, np.uint8), "300"),
        (lambda x, n: ob.concatenate(3), "a list of tensors"),
        (lambda x, n: x.sum(n), "not as a list or a NumPy scalar"),
        (lambda x, n: types.SimpleNamespace(loss=x), "cannot give a SimpleNamespace"),
        (lambda x, n: x.grad, r"use ob\.grad"),
        (lambda x, n: ob.binary_cross_entropy(x[:, :1], x[:, 0]), "and the targets"),
        (lambda x, n: ob.optim.clip_by_value([x], -1), "0 or more"),
    ],
)
def test_mistakes_are_explained(ws, mistake, message):
    with pytest.raises(ob.InvalidArgumentError, match=message):
        ws.function(mistake)(X, np.int64(0))
