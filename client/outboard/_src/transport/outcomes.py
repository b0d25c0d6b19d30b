"""What an exception says about the call that it ended: whether that call took effect."""

import threading
from types import TracebackType

from outboard_protocol.errors import Error, ResultLostError

TOOK_EFFECT = "the call took effect all the same"
UNKNOWN = "it is unknown whether the call took effect"

_ATTRIBUTE = "_outboard_took_effect"


def took_effect(error: BaseException) -> bool | None:
    """Whether the call that `error` ended has changed anything; None if that is unknown.

    It takes any exception that has come out of a call, KeyboardInterrupt included.
    """
    return getattr(error, _ATTRIBUTE, isinstance(error, ResultLostError))


def report(error: BaseException, effect: bool | None, text: str) -> None:
    """Add the outcome to an exception, unless it has one. The exception keeps its class.

    Python ends a program as a shell expects of Ctrl-C only for KeyboardInterrupt itself, and a
    signal handler may raise anything.
    """
    if took_effect(error) is not False:
        return
    setattr(error, _ATTRIBUTE, effect)
    if isinstance(error, Error):
        error.args = (f"{error}; {text}",)
    elif isinstance(error, KeyboardInterrupt) and not error.args:
        error.args = (text,)
    else:
        error.add_note(f"Outboard: {text}")


class _Effects(threading.local):
    count = 0


_effects = _Effects()


def note_effect() -> None:
    """The server has answered that a call of this thread took effect."""
    _effects.count += 1


class Reporting:
    """If an exception ends this block after a call within it took effect, the exception says so."""

    def __enter__(self) -> None:
        self._count = _effects.count

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if error is not None and _effects.count != self._count:
            report(error, True, TOOK_EFFECT)
