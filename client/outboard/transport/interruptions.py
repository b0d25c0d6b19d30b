"""Keeps Ctrl-C from breaking gRPC, whose Python code does not expect an exception everywhere."""

import contextlib
import itertools
import signal
import threading
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Ctrl-C waits for the end of this block, which starts a call and does not wait for it.

    gRPC would lose count of a call that is half started, and then never close its channel.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def release_leaked_lock(error: BaseException) -> None:
    """Call this before any further use of gRPC, whose threads would wait for the lock for ever."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for outer, inner in itertools.pairwise(frames):
        is_in_grpc = outer.f_globals.get("__name__", "").startswith("grpc.")
        if is_in_grpc and inner.f_code.co_name in ("__enter__", "__exit__"):
            if isinstance(manager := inner.f_locals.get("self"), threading.Condition):
                with contextlib.suppress(RuntimeError):  # This thread does not hold it.
                    manager.release()
            # A manager made of a generator gives up its lock when it is dropped.
            inner.clear()
            inner.f_locals.clear()


def hidden_by(error: BaseException) -> BaseException | None:
    """The interruption, if `error` only says that it left a Condition's wait without the lock."""
    is_about_lock = error.args == ("cannot release un-acquired lock",)
    return error.__context__ if type(error) is RuntimeError and is_about_lock else None
