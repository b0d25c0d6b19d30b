"""How a call learns that it should stop."""

import asyncio
import copy
import math
import time

from outboard_protocol.errors import CancelledError, DeadlineError, Error, UnavailableError


class Stopping(UnavailableError):
    """The server is stopping. A client sends its call to the next one, and a job goes on there."""

    def __init__(self, message: str = "the server is stopping") -> None:
        super().__init__(message)


class Interrupt:
    """Set from any thread, and checked by the work wherever it can stop."""

    def __init__(self, timeout: float = math.inf) -> None:
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._error: Error | None = None

    def cancel(self, error: Error | None = None) -> None:
        self._error = error or CancelledError("the run was cancelled")

    def check(self) -> None:
        if self._error is not None:
            # A raised error gathers frames, and with them tensors, which this object would keep.
            raise copy.copy(self._error)
        if time.monotonic() > self._deadline:
            raise DeadlineError(f"the run did not end within {self._timeout:g} s")


class CallInterrupt(Interrupt):
    """That of a whole call, which can also be ended while it waits for its client."""

    def __init__(self, scope: asyncio.Timeout) -> None:
        super().__init__()
        self.reason_for_abort: Error | None = None
        self._scope = scope

    def abort(self, error: Error) -> None:
        """On the event loop."""
        if self.reason_for_abort is None:
            self.reason_for_abort = error
            self._scope.reschedule(0)


def forget_frames(error: BaseException | None) -> None:
    """Free what the failed work held. Its frames often refer to the error, which makes a cycle."""
    while error is not None and error.__traceback__:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
