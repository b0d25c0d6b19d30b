"""The device's guard, which PyTorch asks for the device's type where an exception would abort.

Two things would make that call raise. An exception may be pending, as while one unwinds in
backward. Or a signal such as Ctrl-C may be waiting, whose handler PyTorch's C++ would then run. So
the lookup of the guard's method takes both away, to be raised later. A Python function could not do
that, since a handler may run before its first line. The lookup is made of C's iterators instead.
"""

import ctypes
import functools
import operator
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import torch

from outboard.torch._lazy import postponed

_fetch = ctypes.pythonapi["PyErr_Fetch"]  # Checking declared types would fail for the exception.
_restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))
_answer = repeat(torch._C._autograd.DeviceType.PrivateUse1).__next__

# By thread, this has the addresses of the class, value and traceback that were just fetched.
_fetched: dict[int, bytes] = {}


def _postponing() -> Iterator[Callable[[], Any]]:
    """Yield the guard's method. A generator resumes within its `try`, where any handler runs."""
    thread = threading.get_ident()
    while True:
        try:
            while True:
                if any(addresses := _fetched.pop(thread, b"")):
                    _restore(*struct.unpack("3P", addresses))  # ctypes raises what is pending.
                yield _answer
        except GeneratorExit:
            return
        except BaseException as error:
            postponed.errors[thread] = error


def _lookups() -> Iterator[Callable[[], Any]]:
    """Return an iterator that fetches any pending exception, and resumes its thread's generator."""
    slots = (ctypes.c_void_p * 3)()
    places = [ctypes.byref(slots, k * ctypes.sizeof(ctypes.c_void_p)) for k in range(3)]
    threads = iter(threading.get_ident, None)  # It gives whichever thread asks it.
    # First, the pending exception moves into the slots, and from there into `_fetched`.
    fetches = iter(functools.partial(_fetch, *places), None)
    notes = map(operator.setitem, repeat(_fetched), threads, map(bytes, repeat(slots)))
    # Then the thread's generator raises it again within its `try`, and yields the method.
    generators: dict[int, Iterator[Callable[[], Any]]] = defaultdict(_postponing)
    methods = map(next, map(generators.__getitem__, threads))
    # `zip` runs the stages in that order, and only the last one's result is wanted.
    return map(operator.itemgetter(-1), zip(fetches, notes, methods, strict=False))


class Guard(torch._C._acc.DeviceGuard):
    type_ = property(functools.partial(next, _lookups()))
