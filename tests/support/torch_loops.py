"""Small training loops for the device "outboard", and a count of what they ask of the server."""

import contextlib
from collections import Counter
from unittest import mock

import torch
from torch import nn

from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.remote_graph import RemoteGraph


def classifier(device, optimizer=torch.optim.AdamW, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)
    return model, optimizer(model.parameters(), lr=0.05, **settings)


def batch(device, seed, size=5):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(size, 6, generator=generator), torch.randint(3, [size], generator=generator)
    return x.to(device), y.to(device)


def train(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


def assert_same_weights(ours, theirs):
    for mine, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.detach().cpu(), expected.detach(), atol=1e-5, rtol=1e-4)


@contextlib.contextmanager
def counting():
    """Counts the block's "steps", and the "graphs" that it registers."""
    counts = Counter()

    def counted(owner, method, name):
        original = getattr(owner, method)

        def replacement(*args, **kwargs):
            counts[name] += 1
            return original(*args, **kwargs)

        return mock.patch.object(owner, method, replacement)

    with counted(RemoteGraph, "_send", "steps"), counted(RemoteWorkspace, "register", "graphs"):
        yield counts
