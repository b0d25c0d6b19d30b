"""Activation checkpointing."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from outboard_kernels.cpu.executable import CpuExecutable
from support.torch_programs import program_of

pytestmark = pytest.mark.parametrize("reentrant", [False, True])


def step(reentrant=None, layers=2, length=6):
    """Return a step of a new model, which gives its gradients and the next random number."""
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(8, 2, 64, 0.3, batch_first=True) for _ in range(layers)]
    model = nn.ModuleList(blocks).to("outboard")
    x = torch.randn(4, length, 8).to("outboard").requires_grad_()

    def run():
        y = x
        for block in model:
            y = block(y) if reentrant is None else checkpoint(block, y, use_reentrant=reentrant)
        y.sin().sum().backward()
        return [x.grad, *(p.grad for p in model.parameters()), torch.rand(1, device="outboard")]

    return run


def test_gradients_are_the_same_with_dropout(reentrant):
    expected = [x.cpu() for x in step()()]
    torch.testing.assert_close([x.cpu() for x in step(reentrant)()], expected)


def test_a_layer_keeps_little_more_than_its_input(reentrant):
    def bytes_per_layer(reentrant):
        steps = (step(reentrant, layers, length=128) for layers in (2, 3))
        fewer, more = (CpuExecutable(program_of(each)).peak_bytes for each in steps)
        return more - fewer

    assert bytes_per_layer(reentrant) < bytes_per_layer(None) / 10
