"""An embedding's plain SGD step gives the dense step's result, and touches only its rows."""

import numpy as np
import pytest

import outboard as ob
from outboard import optim

ROWS, WIDTH = 20_000, 16
TABLE = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)


def batches(count):
    """Indices that repeat, within a lookup and between the two."""
    rng = np.random.default_rng(1)
    return [
        rng.choice([0, 5, 77, ROWS - 1, *rng.integers(ROWS, size=4)], (2, count)) for _ in "abc"
    ]


def loss_of(table, ids):
    return (table[ids[0]] ** 2).sum() / 64 + ob.take(table, ids[1], 0).sum() / 16


def gradient_of(table, ids):
    gradient = np.zeros(table.shape)
    np.add.at(gradient, ids[0], table[ids[0]].astype(float) / 32)
    np.add.at(gradient, ids[1], 1 / 16)
    return gradient


def train(ws, step, reference, count=12, dtype=np.float32, tolerance=1e-5):
    """Return the memory that a step takes."""
    expected, step = TABLE.astype(dtype), ws.function(step)
    for ids in batches(count):
        step(ids)
        expected = reference(expected.astype(float), gradient_of(expected, ids)).astype(dtype)
    result = ws.fetch("w")
    np.testing.assert_allclose(result.astype(float), expected.astype(float), tolerance, tolerance)
    return step.profile(ids).peak_bytes


BY_HAND = {
    "plain": (lambda w, g: w - 0.5 * g, lambda w, g: w - 0.5 * g),
    "turned around": (lambda w, g: -g / 2 + w, lambda w, g: w - 0.5 * g),
    "clipped": (lambda w, g: w - ob.clip(g, -0.1, 0.1), lambda w, g: w - g.clip(-0.1, 0.1)),
    "normalised": (lambda w, g: w - g / ob.norm(g), lambda w, g: w - g / np.linalg.norm(g)),
    "by reductions with a background": (
        lambda w, g: w - g * ((g + 2).mean() + (g - 9).max() + ob.exp(g).min()),
        lambda w, g: w - g * ((g + 2).mean() + (g - 9).max() + np.exp(g).min()),
    ),
}
DENSE = {
    "a background": lambda w, g: w - (g + 1),
    "a decay": lambda w, g: w - (g + 0.1 * w),
    "a sign": lambda w, g: g - w,
    "an infinite rate": lambda w, g: w - g * np.inf,
}


def by_hand(ws, update, dtype=np.float32):
    def step(ids):
        ws["w"] = update(ws["w"], ob.grad(loss_of(ws["w"], ids), ws["w"]))

    ws.feed("w", TABLE.astype(dtype))
    return step


@pytest.mark.parametrize("case", BY_HAND)
def test_an_update_by_hand(ws, case):
    update, reference = BY_HAND[case]
    assert train(ws, by_hand(ws, update), reference) < TABLE.nbytes / 8


@pytest.mark.parametrize("count", [1, 100, 400])
def test_any_number_of_indices(ws, count):
    update, reference = BY_HAND["plain"]
    assert train(ws, by_hand(ws, update), reference, count) < TABLE.nbytes / 2


def test_a_table_of_16_bits(ws):
    step = by_hand(ws, lambda w, g: w - 0.5 * g, np.float16)
    peak = train(ws, step, lambda w, g: w - 0.5 * g, dtype=np.float16, tolerance=4e-3)
    assert peak < TABLE.nbytes / 8


@pytest.mark.parametrize("case", DENSE)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_update_that_reaches_every_row_stays_dense(ws, case):
    assert train(ws, by_hand(ws, DENSE[case]), DENSE[case]) >= TABLE.nbytes


def with_sgd(ws, autocast=None, **options):
    ws.feed("w", TABLE)
    sgd = optim.SGD(ws, ["w"], 0.5, **options)

    def step(ids):
        with ob.autocast(autocast):
            loss = loss_of(ws["w"], ids)
        sgd.minimize(loss)

    return step


@pytest.mark.parametrize("autocast", [None, np.float16], ids=["plain", "with a scaled loss"])
def test_sgd(ws, autocast):
    assert train(ws, with_sgd(ws, autocast), lambda w, g: w - 0.5 * g) < TABLE.nbytes / 8


def test_sgd_with_a_limit_on_the_norm(ws):
    step = with_sgd(ws, max_grad_norm=0.1)
    assert train(ws, step, lambda w, g: w - 0.05 * g / np.linalg.norm(g)) < TABLE.nbytes / 8


def test_sgd_with_momentum_and_weight_decay_moves_every_row(ws):
    velocity = np.zeros(TABLE.shape)

    def reference(w, g):
        velocity[...] = 0.9 * velocity + g + 0.01 * w
        return w - 0.5 * velocity

    train(ws, with_sgd(ws, momentum=0.9, weight_decay=0.01), reference)


def test_a_step_that_overflows_is_skipped(ws):
    ws.feed("w", TABLE)
    sgd = optim.SGD(ws, ["w"], 0.5)

    @ws.function
    def step(ids, factor):
        with ob.autocast(np.float16):
            loss = loss_of(ws["w"], ids) * factor
        sgd.minimize(loss)

    step(batches(12)[0], np.float32(1e38))
    assert sgd.skipped_steps == 1
    np.testing.assert_array_equal(ws.fetch("w"), TABLE)
