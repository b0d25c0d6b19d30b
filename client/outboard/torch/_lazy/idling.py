"""Sends the record of an idle program, if it is all that keeps dropped tensors on the server."""

import atexit
import os
import threading

from outboard._src.transport.session import Held
from outboard.torch._lazy import record, sending
from outboard.torch._lazy.values import Value

_IDLE_SECONDS = 1.0
_WORTHWHILE_BYTES = 1 << 20  # A send at an odd point of a loop costs a graph.


def watch() -> None:
    stop = threading.Event()
    threading.Thread(target=_watch, args=[stop], name="outboard-idling", daemon=True).start()

    @atexit.register
    def leave() -> None:
        with record.lock:  # The interpreter must not end while the thread is within a call.
            stop.set()

    if hasattr(os, "register_at_fork"):  # A child must not inherit a lock that a thread holds.
        release = record.lock.release
        os.register_at_fork(
            before=record.lock.acquire, after_in_parent=release, after_in_child=release
        )


def _watch(stop: threading.Event) -> None:
    pending, seen = record.main, None
    while not stop.wait(_IDLE_SECONDS):
        with record.lock:
            is_idle, seen = seen == pending.position and not stop.is_set(), pending.position
            if is_idle and not pending.error and _pinned_bytes(pending) >= _WORTHWHILE_BYTES:
                sending.send_quietly()


def _pinned_bytes(pending: record.Record) -> int:
    """Return the size of the tensors on the server that only the record refers to."""
    values = {x for each in pending.instructions for x in each.operands if type(x) is Value}
    places = (x.place for x in values if not (x.owner and x.owner()))
    return sum(x.spec.nbytes for x in places if type(x) is Held and hasattr(x, "spec"))
