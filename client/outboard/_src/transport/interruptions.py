"""Keeps Ctrl-C from breaking gRPC, whose Python code does not expect an exception everywhere."""

import contextlib
import itertools
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

# Programs raise exceptions from these signals' handlers, to stop or to limit a call's time.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextlib.contextmanager
def deferred(unless: Callable[[], bool] | None = None) -> Iterator[None]:
    """Hold back signals during this block, which should start a call and not wait for it.

    gRPC would lose count of a call that is half started, and then never close its channel.
    A signal is handled at once if `unless` returns true.
    """
    is_main = threading.current_thread() is threading.main_thread()  # Only it runs handlers.
    found = ((number, signal.getsignal(number)) for number in _SIGNALS if is_main)
    handlers = {number: handler for number, handler in found if callable(handler)}
    caught: list[tuple[Any, Any]] = []

    def catch(number: Any, frame: Any) -> None:
        if unless and unless():
            handlers[number](number, frame)
        else:
            caught.append((number, frame))

    try:
        with contextlib.ExitStack() as restoring:
            for number, handler in handlers.items():
                restoring.callback(signal.signal, number, handler)
                signal.signal(number, catch)
            yield
    finally:
        for number, frame in caught:
            handlers[number](number, frame)


def release_leaked_lock(error: BaseException) -> None:
    """Release a lock of gRPC's that `error` has left held, by interrupting a `with` statement.

    Call this before any further use of gRPC, whose threads would wait for the lock for ever.
    """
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
    """Return the interruption behind `error`, if it only broke a Condition's wait."""
    is_about_lock = error.args == ("cannot release un-acquired lock",)
    return error.__context__ if type(error) is RuntimeError and is_about_lock else None
