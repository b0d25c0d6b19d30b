"""Reductions, losses and their gradients at hard values, against NumPy and SciPy in float64.

The values are drawn from seeds: large offsets, long axes, infinite logits and 16 bits. Sizes are
arguments of a GPU's kernels, so the draws of one test share them.
"""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import outboard as ob
from support.table import BF16, F16, F32, F64, I32, I64, node

SEEDS = range(3)
ROUNDINGS = 4  # how many roundings to float32 an error may amount to
FINITE_STAND_IN = 1e4  # a logit so large that in float64 it gives the limit


def assert_accurate(got, exact, dtype, scale=None, roundings=ROUNDINGS):
    """Within a few roundings to float32 of `scale`, by default itself, and one to its dtype."""
    assert got.dtype == dtype
    limits = ml_dtypes.finfo(dtype)
    got, exact = np.float64(got), np.broadcast_to(exact, got.shape)
    is_finite = np.isfinite(exact)
    np.testing.assert_array_equal(got[~is_finite], exact[~is_finite])
    allowed = roundings * np.finfo(F32).eps * np.abs(exact if scale is None else scale)
    allowed = allowed + np.abs(exact) * float(limits.eps) / 2 + float(limits.smallest_subnormal)
    errors = np.abs(got[is_finite] - exact[is_finite]) / allowed[is_finite]
    assert errors.max(initial=0) <= 1


def offset_noise(rng, shape, dtype):
    """Terms of one sign, whose rounding errors add up, and which differ only in last digits."""
    offset, spread = {
        F16: (20_000, 900),
        BF16: (1e25, 1e24),
        F32: (10 ** rng.uniform(3, 6), 1),
        I32: (2e9, 5),
        I64: (1.7e12, 5),
    }[dtype]
    return rng.normal(offset, spread, shape).astype(dtype)


def check_statistics(ws, dtype, shape, axis):
    statistics = ws.function(lambda x: (x.mean(axis), x.std(axis)))
    for seed in SEEDS:
        x = offset_noise(np.random.default_rng(seed), shape, dtype)
        mean, deviation = statistics(x)
        result = F32 if dtype.kind == "i" else dtype
        assert_accurate(mean, np.float64(x).mean(axis), result)
        assert_accurate(deviation, (np.float64(x) - float(x.flat[0])).std(axis), result)


def test_statistics_along_a_long_leading_axis(ws):
    check_statistics(ws, F32, (60_001, 2), 0)


REDUCTIONS = [
    ((3, 50_001), 1),
    ((2, 30_011, 3), 1),
    ((20_011, 3, 2), (0, 2)),
    ((301, 299, 2), (0, 1)),
]


@pytest.mark.parametrize(("shape", "axis"), REDUCTIONS, ids=str)
@pytest.mark.parametrize("dtype", [F16, BF16, F32, I32, I64], ids=str)
def test_statistics_along_any_axes(ws, dtype, shape, axis):
    check_statistics(ws, dtype, shape, axis)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_gradients_of_statistics(ws, dtype):
    slopes = ws.function(lambda x: [ob.grad(y.sum(), x) for y in (x.var(0), x.std(0))])
    for seed in SEEDS:
        x = offset_noise(np.random.default_rng(seed), (5_000, 2), dtype)
        deviations = np.float64(x) - np.float64(x).mean(0)
        exact = 2 * deviations / len(x), deviations / deviations.std(0) / len(x)
        for got, want in zip(slopes(x), exact, strict=True):
            assert_accurate(got, want, dtype, scale=np.abs(want).max())


def test_running_and_scattered_sums(ws):
    sums = ws.function(lambda x, bins: (x.cumsum(0), ob.scatter(ob.zeros(2), bins, x, "add")))
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        x, bins = offset_noise(rng, 50_000, F32), rng.integers(0, 2, 50_000)
        running, scattered = sums(x, bins)
        assert_accurate(running, np.float64(x).cumsum(), F32, roundings=16)
        assert_accurate(scattered, np.bincount(bins, np.float64(x)), F32)


def bias_gradient(x):
    bias = ob.zeros(2)
    return ob.grad(x + bias, bias, x)


def pooled(x):
    return ob.avg_pool(x.T[None], len(x)).ravel() * len(x)


def segment_sum(x):
    return node("caffe2.LengthsSum")(x, np.int32([len(x)]))[0]


@pytest.mark.parametrize("total", [bias_gradient, pooled, segment_sum])
def test_sums_within_other_operations(ws, total):
    x = np.full((200_000, 2), 0.1, F32)
    assert_accurate(ws.function(total)(x), np.float64(x).sum(0), F32)


@pytest.mark.parametrize(
    "mean",
    [
        lambda x: node("caffe2.LengthsMean")(x, np.int32([len(x)])),
        lambda x: node("caffe2.ReduceFrontMean")(x, np.int32([len(x)])),
        lambda x: node("Mean")(x[0], x[1]),
    ],
)
def test_a_mean_of_integers_does_not_wrap_around(ws, mean):
    assert ws.function(mean)(np.full(300, 100, np.int8)).item() == 100


def masked_logits(rng, dtype, classes=300):
    """Rows with some classes masked, with all but one masked, and with one that is certain."""
    logits = rng.normal(rng.uniform(-500, 500), 3, (6, classes))
    logits[rng.random(logits.shape) < 0.5] = -np.inf
    logits[:, 0] = logits.max(1) - 1
    logits[1, 1:] = -np.inf
    logits[2, 0] = np.inf
    return logits.astype(dtype)


def near_limit(logits):
    return np.clip(np.float64(logits), -FINITE_STAND_IN, FINITE_STAND_IN)


def check_softmax_family(ws, dtype):
    @ws.function
    def family(x):
        total = ob.logsumexp(x, 1)
        losses = ob.cross_entropy(x, np.zeros(len(x), int), reduction="none")
        return total, ob.grad(total.sum(), x), losses, ob.grad(losses.sum(), x)

    for seed in SEEDS:
        x = masked_logits(np.random.default_rng(seed), dtype)
        total, total_slope, losses, loss_slope = family(x)
        logs = scipy.special.log_softmax(near_limit(x), 1)
        assert_accurate(total, scipy.special.logsumexp(np.float64(x), 1), dtype)
        assert_accurate(total_slope, np.exp(logs), dtype, scale=1)
        assert_accurate(losses, -logs[:, 0], dtype)
        assert_accurate(loss_slope, np.exp(logs) - np.eye(1, x.shape[1]), dtype, scale=1)


def test_infinite_logits_give_the_limit(ws):
    check_softmax_family(ws, BF16)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_infinite_logits_give_the_limit_in_other_dtypes(ws, dtype):
    check_softmax_family(ws, dtype)


inf = np.inf
LOGITS = np.float32([[-inf, 1, 2], [-inf, -inf, 0.5], [3, inf, -inf]])
PROBABILITIES = np.float32([[0, 0.25, 0.75], [0, 0, 1], [0, 1, 0]])
SIGNS = np.float32(LOGITS > 0)
MASKED_LABELS = np.int64([1, 0, 1])  # the second names a masked class, and must not count
SKIP_SECOND = np.float32([1, 0, 1])

AT_THE_LIMIT = {
    "softmax": ob.softmax,
    "caffe2 softmax": node("caffe2.Softmax"),
    "soft labels": lambda x: ob.cross_entropy(x, PROBABILITIES),
    "class weights": lambda x: ob.cross_entropy(x, MASKED_LABELS, weight=np.float32([0, 1, 2])),
    "ignored label": lambda x: ob.cross_entropy(x, MASKED_LABELS, ignore_index=0),
    "smoothing": lambda x: ob.cross_entropy(
        x[:1], np.int64([1]), weight=np.float32([0, 1, 2]), label_smoothing=0.1
    ),
    "onnx loss": lambda x: node("SoftmaxCrossEntropyLoss")(x, MASKED_LABELS, np.float32([0, 1, 2])),
    "caffe2 loss": lambda x: node("caffe2.SoftmaxWithLoss", 2)(x, MASKED_LABELS, SKIP_SECOND)[1],
    "caffe2 soft labels": lambda x: node("caffe2.SoftmaxWithLoss", 2, label_prob=True)(
        x, PROBABILITIES
    )[1],
    "binary": lambda x: ob.binary_cross_entropy(x, SIGNS),
    "caffe2 sigmoid": lambda x: node("caffe2.SigmoidCrossEntropyWithLogits")(x, SIGNS),
    "caffe2 unjoined": lambda x: node(
        "caffe2.SigmoidCrossEntropyWithLogits", unjoined_lr_loss=True
    )(x[:2], SIGNS[:2]),
    "caffe2 weighted sigmoid": lambda x: node("caffe2.WeightedSigmoidCrossEntropyWithLogits")(
        x, 1 - SIGNS, np.float32(np.isfinite(LOGITS))
    ),
    "softplus": lambda x: ob.softplus(x[:2]),
    "nested logsumexp": lambda x: ob.logsumexp(ob.logsumexp(x[:2], 0)),
    "running logsumexp": lambda x: node("LogCumSumExp", axis=1)(x[:2])[:, -1],
    "attention mask": lambda x: ob.attention(*[PROBABILITIES[None, None]] * 3, x),
}


@pytest.mark.parametrize("name", AT_THE_LIMIT)
def test_infinite_logits_give_what_large_ones_do(ws, name):
    @ws.function
    def with_gradient(x):
        y = AT_THE_LIMIT[name](x)
        return y, ob.grad((y * y).sum(), x)

    for got, want in zip(with_gradient(LOGITS), with_gradient(near_limit(LOGITS)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, equal_nan=False)


def test_a_row_that_is_all_masked_has_no_weight(ws):
    @ws.function
    def results(x):
        weights, total = ob.softmax(x), ob.logsumexp(x)
        padding = ob.cross_entropy(x, np.int64(-1), ignore_index=-1, reduction="sum")
        slopes = [ob.grad(y, x) for y in (weights[0], total, padding)]
        return [weights, padding, *slopes], [total, ob.log_softmax(x)]

    zeros, logarithms = results(np.full(3, -inf, F64))
    assert all((y == 0).all() for y in zeros)
    assert all((y == -inf).all() for y in logarithms)


def test_a_nan_logit_is_not_hidden(ws):
    results = ws.function(lambda x: (ob.softmax(x), ob.logsumexp(x)))
    assert all(np.isnan(y).all() for y in results(np.float32([np.nan, -inf, inf, 0])))
