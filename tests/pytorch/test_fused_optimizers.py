"""Optimizers that take all parameters in one call, against the CPU's plain ones."""

from functools import partial

import pytest
import torch
from torch import optim

FUSED = {
    "SGD": partial(optim.SGD, weight_decay=0.1),
    "SGD with momentum": partial(optim.SGD, momentum=0.9, dampening=0.2, maximize=True),
    "Nesterov": partial(optim.SGD, momentum=0.9, nesterov=True),
    "Adam": partial(optim.Adam, weight_decay=0.1, amsgrad=True, betas=(0.5, 0.6)),
    "AdamW": partial(optim.AdamW, weight_decay=0.1),
    "Adagrad": partial(optim.Adagrad, lr_decay=0.1, weight_decay=0.1),
}
OTHERS = ("Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
FOREACH = FUSED | {name: getattr(optim, name) for name in OTHERS}


def trained(make, device, **options):
    torch.manual_seed(0)
    parameters = [torch.randn(shape).to(device).requires_grad_() for shape in [(3, 4), (5,), ()]]
    optimizer = make(parameters, lr=0.1, **options)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for _ in range(4):
        optimizer.zero_grad()
        sum(x.sin().sum() for x in parameters).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 2, foreach=options.get("foreach"))
        optimizer.step()
        schedule.step()
    return [x.detach().cpu() for x in parameters]


@pytest.mark.parametrize("make", FUSED.values(), ids=FUSED)
def test_a_fused_optimizer(make):
    torch.testing.assert_close(trained(make, "outboard", fused=True), trained(make, "cpu"))


@pytest.mark.parametrize("make", FOREACH.values(), ids=FOREACH)
def test_a_foreach_optimizer(make):
    torch.testing.assert_close(trained(make, "outboard", foreach=True), trained(make, "cpu"))


@pytest.mark.parametrize(("gradient", "expected"), [(3.0, 0.7), (float("inf"), 1.0)])
def test_a_fused_step_unscales_its_gradients_and_skips_an_overflow(gradient, expected):
    x = torch.ones(2, device="outboard", requires_grad=True)
    optimizer, scaler = optim.SGD([x], lr=0.1, fused=True), torch.amp.GradScaler("outboard")
    scaler.scale((x * gradient).sum()).backward()
    scaler.step(optimizer)
    assert x.tolist() == pytest.approx([expected] * 2)
