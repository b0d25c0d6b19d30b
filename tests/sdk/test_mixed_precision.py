"""Training with 16-bit weights, gradients and products."""

import numpy as np
import pytest

import outboard as ob
from outboard import optim
from support import servers

HALVES = pytest.mark.parametrize("dtype", [np.float16, ob.bfloat16], ids=["float16", "bfloat16"])


@HALVES
def test_steps_too_small_for_a_weight_add_up(ws, dtype):
    ws.feed("w", np.ones(4, np.float32))
    optimizer = optim.SGD(ws, ["w"], lr=1e-4)
    ws.feed("w", np.ones(4, dtype))
    step = ws.function(lambda: optimizer.minimize(ws["w"].sum()))
    list(step.map([()] * 100))
    np.testing.assert_array_equal(ws.fetch("w"), np.full(4, 0.99, dtype), strict=True)

    ws.feed("w", np.array([0, 0.5, 0.99, 0.99], dtype))  # An assignment counts, as in pruning.
    list(step.map([()] * 100))
    np.testing.assert_array_equal(ws.fetch("w"), np.array([-0.01, 0.49, 0.98, 0.98], dtype))


def test_a_norm_beyond_the_range_of_float16_is_clipped(ws):
    gradient = np.full(400, 6e4, np.float16)
    clipped = ws.function(optim.clip_by_norm)([gradient], 0.01)[0]
    np.testing.assert_array_equal(clipped, np.full(400, 5e-4, np.float16), strict=True)

    ws.feed("w", np.zeros(400, np.float16))
    optim.SGD(ws, ["w"], lr=1, max_grad_norm=0.01).apply({"w": gradient})
    np.testing.assert_array_equal(ws.fetch("w"), -clipped)


def scaled_step(ws, mode="graph", **options):
    """Steps on `factor * sum(x @ w)`, whose gradient is `factor` throughout."""
    ws.feed("w", np.zeros((2, 2), np.float32))
    optimizer = optim.SGD(ws, ["w"], lr=1, **options)

    def step(factor):
        with ob.autocast("float16"):
            loss = (np.ones((1, 2), np.float32) @ ws.parameter("w")).sum() * factor
        optimizer.apply(optim.clip_by_value(optimizer.gradients(loss), 100.0))

    return optimizer, ws.function(step) if mode == "graph" else step


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_gradient_below_the_range_of_float16_is_not_lost(ws, mode):
    _, step = scaled_step(ws, mode)
    step(1e-8)
    np.testing.assert_allclose(ws.fetch("w"), -1e-8, rtol=1e-3)


def test_an_overflow_skips_the_step_as_pytorchs_scaler_does(ws):
    torch = servers.need_module("torch")
    ws.feed("w", np.ones((2, 2), np.float32))
    optimizer = optim.AdamW(ws, ["w"], lr=0.1, max_grad_norm=1.0)
    w, x = torch.ones(2, 2, requires_grad=True), np.float32([[1, 3]])
    theirs, scaler = torch.optim.AdamW([w], lr=0.1), torch.amp.GradScaler("cpu")

    @ws.function
    def step(factor):
        with ob.autocast("float16"):
            optimizer.minimize((x @ ws["w"]).sum() * factor)

    for factor in (1.0, 1.0, 1.0, 0.5, np.inf, 0.01, np.nan, 0.25):
        step(factor)
        theirs.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = (torch.tensor(x) @ w).float().sum() * factor
        scaler.scale(loss).backward()
        scaler.unscale_(theirs)
        torch.nn.utils.clip_grad_norm_([w], 1.0)
        scaler.step(theirs)
        scaler.update()
        assert optimizer.loss_scale == scaler.get_scale()
        np.testing.assert_allclose(ws.fetch("w"), w.detach(), rtol=1e-5)
    assert (optimizer.steps, optimizer.skipped_steps) == (4, 4)


def test_an_overflow_is_skipped_by_whichever_handle_applies_it(ws):
    ws.feed("w", np.ones((2, 2), np.float32))
    worker, stepper = (optim.SGD(ws, ["w"], lr=0.25) for _ in range(2))
    apply = ws.function(stepper.apply)
    apply({"w": np.ones((2, 2), np.float32)})  # traced before any loss is scaled

    @ws.function
    def gradients(x):
        with ob.autocast("float16"):
            return worker.gradients((x @ ws["w"]).sum())

    for x in (2, 0.25):
        apply(gradients(np.full((1, 2), x, np.float32)))
    assert (stepper.steps, stepper.skipped_steps, stepper.loss_scale) == (2, 1, 2**15)
    np.testing.assert_array_equal(ws.fetch("w"), np.full((2, 2), 0.75 - 0.0625))


def test_small_steps_add_up_across_optimizers(ws):
    for name in "vw":
        ws.feed(name, np.ones(4, np.float16))
    for names in (["w"], ["v", "w"], ["w"]):  # Only the three steps together change the weight.
        optim.SGD(ws, names, lr=1e-4).apply({"w": np.ones(4, np.float32)})
    np.testing.assert_array_equal(ws.fetch("w"), np.full(4, 0.9997, np.float16))


def test_an_overflow_spoils_only_its_own_accumulation(ws):
    optimizer, step = scaled_step(ws, accumulate=2)
    for factor in (1e9, 0.25, 0.25, 0.75):
        step(factor)
    assert (optimizer.steps, optimizer.skipped_steps, optimizer.loss_scale) == (1, 1, 2**15)
    np.testing.assert_array_equal(ws.fetch("w"), np.full((2, 2), -0.5))


def test_the_scale_grows_after_a_streak_of_finite_steps(ws):
    optimizer, step = scaled_step(ws)
    ws.feed("w/sgd.finite_streak", np.int64(1998))
    scales = [(step(0.125), optimizer.loss_scale)[1] for _ in range(3)]
    assert scales == [2**16, 2**17, 2**17]


def test_a_scaled_loss_that_was_made_under_no_grad_is_refused(ws):
    _, step = scaled_step(ws, "eager")
    with pytest.raises(ob.AutogradError, match="no_grad"):
        ws.function(ob.no_grad()(step))(1.0)
