"""Closes idle channels around fork() and at exit, which gRPC survives only with none open."""

import atexit
import contextlib
import math
import os
import threading
import time
import weakref
from pathlib import Path
from typing import Protocol


class ForkAware(Protocol):
    def suspend(self) -> bool:
        """Close what gRPC has open, to be reopened on demand. Return False if it is in use."""

    def resume(self) -> None:
        """In the parent, reopen what cannot wait to be needed."""

    def disown(self) -> None:
        """In the child, let go of what only the parent may use or end."""

    def leave(self) -> None:
        """At exit, have the server free what it keeps for this process."""


BROKEN = (
    "this process was forked during a call to Outboard, and gRPC cannot work in it; "
    "fork between calls, or use multiprocessing's 'spawn' or 'forkserver' method"
)

_GRPC_THREADS = ("grpc", "event_engine", "lifeguard")
_WIND_DOWN_SECONDS = 0.5  # A fork waits this long only if the program has channels of its own.

# A fork holds this lock, and so does whoever opens or closes a channel, so the two never overlap.
lock = threading.RLock()
is_broken = False  # True in a process that was forked while gRPC was in use.

_members: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_was_busy = False
_last_close = -math.inf


def watch(member: ForkAware) -> None:
    with lock:
        _members.add(member)


def note_closed_channel() -> None:
    global _last_close
    _last_close = time.monotonic()


def _before() -> None:
    global _was_busy
    lock.acquire()
    _was_busy = is_broken or False in [member.suspend() for member in list(_members)]
    # gRPC winds down on threads of its own, and a child that copies their locks hangs. Look
    # twice, since one thread may hand over to a new one while we are looking.
    while not _was_busy and time.monotonic() < _last_close + _WIND_DOWN_SECONDS:
        if not _grpc_has_threads() and not _grpc_has_threads():
            break
        time.sleep(0.001)


def _grpc_has_threads() -> bool:
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            if name.read_text(errors="replace").startswith(_GRPC_THREADS):
                return True
    return False


def _in_parent() -> None:
    lock.release()
    for member in list(_members):
        member.resume()


def _in_child() -> None:
    global lock, is_broken
    lock, is_broken = threading.RLock(), _was_busy
    for member in list(_members):
        member.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)


@atexit.register
def _before_exit() -> None:
    """Close all channels now. Once Python has frozen gRPC's threads, dropping a call can hang."""
    with lock:
        members = list(_members)
    for member in members:
        member.leave()
        with lock:
            member.suspend()
