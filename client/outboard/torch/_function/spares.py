"""Lets a call write a gradient over the one that it replaces, if nothing can tell the difference.

Otherwise the server would hold two sets of gradients during a step, and both sides would make and
free a tensor for each parameter at each call.
"""

import functools
import sys
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch

from outboard.torch._lazy import sending
from outboard.torch._lazy.values import Layout
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import RemoteTensor, empty


class Replaced(NamedTuple):
    """A gradient that a step replaces without reading it."""

    owner: torch.Tensor
    layout: Layout


def for_gradients(replaced: Mapping[int, Replaced], is_first: bool) -> dict[int, RemoteTensor]:
    """Return the tensors that may take the new gradients, under the same keys.

    A first call gets new ones where there are none, so that its graph is that of all later calls.
    """
    found, alone = {}, _references_when_alone()
    for key, (owner, layout) in replaced.items():
        if _references(owner) == alone and _fills(owner.grad, layout):
            found[key] = owner.grad
    if is_first and (missing := [key for key in replaced if key not in found]):
        for key in missing:
            found[key] = empty(replaced[key].layout)
            access.read(found[key])  # This fills it.
        sending.send()
    return found


def _fills(gradient: RemoteTensor, layout: Layout) -> bool:
    storage = gradient._storage
    return gradient._layout == storage.layout == layout and not storage.blob


def _references(owner: torch.Tensor) -> tuple[int, ...]:
    """Count what would show a write to a tensor's gradient, in Python, in C++ and through views."""
    if type(gradient := owner.grad) is not RemoteTensor or gradient.requires_grad:
        return ()
    strong = sys.getrefcount(gradient), gradient._use_count(), sys.getrefcount(gradient._storage)
    return *strong, weakref.getweakrefcount(gradient), len(vars(gradient))


@functools.cache
def _references_when_alone() -> tuple[int, ...]:
    """Return the counts of a gradient that only its owner has. They vary with the versions."""
    layout = Layout.contiguous(torch.float32, ())
    with torch.inference_mode(False):
        owner = empty(layout)
        owner.grad = empty(layout)
    return _references(owner)
