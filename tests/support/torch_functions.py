"""Compares a program that uses `outboard.torch.function` with the same one on the CPU."""

import torch
from torch.utils._pytree import tree_map

from outboard.torch import function


def snapshot(tree):
    return tree_map(lambda x: x.detach().cpu().clone() if torch.is_tensor(x) else x, tree)


def compare(program, recordings=None):
    """`program(device, wrap)` yields what it sees. Its steps must run `recordings` times."""
    runs = []

    def wrap(step):
        def counted(*args, **kwargs):
            runs.append(None)
            return step(*args, **kwargs)

        return function(counted)

    expected = list(map(snapshot, program("cpu", lambda step: step)))
    seen = list(map(snapshot, program("outboard", wrap)))
    torch.testing.assert_close(seen, expected, atol=2e-5, rtol=1e-4)
    assert recordings in (None, len(runs))
