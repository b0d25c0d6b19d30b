"""Runs autograd on the calling thread, and raises any exception that the guard took from it."""

from typing import Any

import torch

from outboard.torch._lazy import pacing, postponed, record

_run_engine = torch.autograd._engine_run_backward


def run_backward(*args: Any, **kwargs: Any) -> Any:
    before = record.main.position
    try:
        # The engine's own thread could not share the record's lock, and may abort the exit.
        with torch.autograd.set_multithreading_enabled(False), record.in_backward():
            gradients = _run_engine(*args, **kwargs)
    finally:
        postponed.raise_any()
    if record.main.position != before:  # Otherwise it has been the backward of another device.
        pacing.after_backward()
    return gradients
