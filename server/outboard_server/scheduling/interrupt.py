"""How a run learns that it should stop."""

import math
import time

from outboard.errors import CancelledError, DeadlineError, Error


class Interrupt:
    """Set from any thread, and checked by the run wherever it can stop."""

    def __init__(self, timeout: float = math.inf) -> None:
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._error: Error | None = None

    def cancel(self, error: Error | None = None) -> None:
        self._error = error or CancelledError("the run was cancelled")

    def check(self) -> None:
        if self._error is not None:
            raise self._error
        if time.monotonic() > self._deadline:
            raise DeadlineError(f"the run did not end within {self._timeout:g} s")
