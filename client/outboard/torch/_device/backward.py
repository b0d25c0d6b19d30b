"""Runs autograd so that an exception in backward is an ordinary exception.

While an exception unwinds, autograd's engine restores the device. That calls our guard, and calling
Python with an exception pending aborts the process. So the guard takes the exception away, and it
is raised again once the engine has returned.
"""

import ctypes
import threading
from typing import Any

import torch

from outboard.torch._lazy import pacing, record


class _Taken(threading.local):
    error: BaseException | None = None


_taken = _Taken()
_run_engine = torch.autograd._engine_run_backward
_raise_if_pending = ctypes.pythonapi.PyErr_Occurred  # ctypes raises what is pending after a call.
_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1


class Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        try:
            _raise_if_pending()
        except BaseException as error:
            _taken.error = error
        return _DEVICE_TYPE


def run_backward(*args: Any, **kwargs: Any) -> Any:
    try:
        # The engine's own thread could not share the record's lock, and may abort the exit.
        with torch.autograd.set_multithreading_enabled(False), record.in_backward():
            gradients = _run_engine(*args, **kwargs)
    finally:
        error, _taken.error = _taken.error, None
        if error:
            raise error from error.__cause__
    pacing.after_backward()
    return gradients
