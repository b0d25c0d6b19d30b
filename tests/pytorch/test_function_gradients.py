"""A call writes over the last call's gradients only if the program cannot tell."""

import functools
from unittest import mock

import pytest
import torch

from outboard._src.transport.remote_graph import RemoteGraph
from outboard.torch import function
from support.torch_loops import batch, classifier, train


def the_tensor(grad):
    return lambda: grad


def a_view(grad):
    return functools.partial(torch.clone, grad[1:])


def an_unsent_result(grad):
    return the_tensor(grad * 2)


def saved_by_autograd(grad):
    x = torch.ones_like(grad, requires_grad=True)
    total = (x * grad).sum()
    return lambda: torch.autograd.grad(total, x)[0]


def another_gradient(grad):
    other = torch.empty_like(grad)
    other.grad = grad
    return lambda: other.grad


@pytest.mark.parametrize(
    "keep", [the_tensor, a_view, an_unsent_result, saved_by_autograd, another_gradient]
)
def test_a_gradient_that_the_program_keeps_stays_as_it_was(keep):
    def run(device, wrap):
        model, optimizer = classifier(device)
        step, weight = wrap(functools.partial(train, model, optimizer)), next(model.parameters())
        kept = []
        for number in range(4):
            step(*batch(device, number))
            if number % 2 == 0:
                kept.append(keep(weight.grad))
        return [read().cpu() for read in kept], [p.grad.cpu() for p in model.parameters()]

    torch.testing.assert_close(run("outboard", function), run("cpu", lambda step: step))


def test_a_warm_call_makes_no_tensor_on_the_server_but_its_result():
    step = function(functools.partial(train, *classifier("outboard")))
    step(*batch("outboard", 0))
    with mock.patch.object(RemoteGraph, "run", autospec=True, side_effect=RemoteGraph.run) as run:
        step(*batch("outboard", 1))
    assert len(run.call_args.kwargs["hold"]) == 1


def test_a_failed_call_leaves_the_gradients():
    model, optimizer = classifier("outboard")
    step = function(functools.partial(train, model, optimizer))
    x, y = batch("outboard", 0)
    with pytest.raises(IndexError):
        step(x, y + 100)
    assert all(p.grad is None for p in model.parameters())
    step(x, y)
    before = [p.grad.cpu() for p in model.parameters()]
    with pytest.raises(IndexError):
        step(x + 1, y + 100)
    torch.testing.assert_close([p.grad.cpu() for p in model.parameters()], before, rtol=0, atol=0)
