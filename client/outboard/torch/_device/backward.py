"""Runs autograd so that an exception in backward is an ordinary exception.

While an exception unwinds, autograd's engine restores the device. That calls our guard, and calling
Python with an exception pending aborts the process. So the guard takes the exception away, and it
is raised again once the engine has returned.
"""

import ctypes
import threading
import traceback
from types import FrameType
from typing import Any

import torch

from outboard._src.transport import interruptions
from outboard.torch._lazy import pacing, record


class _Taken(threading.local):
    error: BaseException | None = None
    is_in_backward = False


_taken = _Taken()
_run_engine = torch.autograd._engine_run_backward
_raise_if_pending = ctypes.pythonapi.PyErr_Occurred  # ctypes raises what is pending after a call.
_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1


class Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        _take_pending_error()
        return _DEVICE_TYPE


def _take_pending_error() -> None:
    try:
        _raise_if_pending()
    except BaseException as error:
        if not _taken.is_in_backward:  # Only Ctrl-C gets here then, and that may pass.
            raise
        _taken.error = error


def run_backward(*args: Any, **kwargs: Any) -> Any:
    before = record.main.position
    with interruptions.deferred(unless=_is_interruptible):
        outer, _taken.is_in_backward = _taken.is_in_backward, True
        try:
            # The engine's own thread could not share the record's lock, and may abort the exit.
            with torch.autograd.set_multithreading_enabled(False), record.in_backward():
                gradients = _run_engine(*args, **kwargs)
        finally:
            error, _taken.error, _taken.is_in_backward = _taken.error, None, outer
            if error:
                raise error from error.__cause__
    if record.main.position != before:  # Otherwise it has been the backward of another device.
        pacing.after_backward()
    return gradients


def _is_interruptible(frame: FrameType) -> bool:
    """Whether this is code that the engine has called, other than the guard, which cannot raise."""
    _take_pending_error()
    landmarks = Guard.type_.__code__, _run_engine.__code__, run_backward.__code__
    codes = (each.f_code for each, _ in traceback.walk_stack(frame))
    return next((code for code in codes if code in landmarks), None) is _run_engine.__code__
