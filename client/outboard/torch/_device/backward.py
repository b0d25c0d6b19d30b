"""Runs autograd on the calling thread, and makes a backward all or nothing.

A forward may turn out to have failed long after the backward has been recorded. Eager PyTorch would
not have got so far, so no gradient then counts, not even one that does not depend on the failure.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from outboard.torch._device import first_use
from outboard.torch._lazy import pacing, postponed, record
from outboard.torch._tensors.tensor import RemoteTensor
from outboard_protocol.errors import Error

_run_engine = torch.autograd._engine_run_backward


def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    before = record.main.position
    # The engine's own thread could not share the record's lock, and may abort the exit.
    has_threads = torch._C._is_multithreading_enabled() and not first_use.has_happened
    try:
        with torch.autograd.set_multithreading_enabled(has_threads), record.in_backward():
            gradients = _run_engine(roots, *args, **kwargs)
    finally:
        postponed.raise_any()
    if record.main.position != before:  # Otherwise it has been the backward of another device.
        nodes = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
        with record.lock:
            record.main.join(before, functools.partial(_drop_failed_gradients, nodes))
        pacing.after_backward()
    return gradients


def _drop_failed_gradients(nodes: list[Any]) -> None:
    """Take back the gradients that a failed backward has given to leaves that had none."""
    seen = {None}
    while nodes:
        if (node := nodes.pop()) in seen:
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        if isinstance(node, torch._C._functions.AccumulateGrad):
            grad = node.variable.grad
            value = grad._storage.value if isinstance(grad, RemoteTensor) else None
            if value and isinstance(value.place, Error):
                node.variable.grad = None
