"""Waiting on the event loop for something, in a way that the caller's interrupt can end."""

import asyncio
from typing import Any

from outboard_protocol.errors import Error
from outboard_server.execution.scheduling.callers import Interrupt, current_caller

_POLL_SECONDS = 0.05  # A waiting call notices within this time that it was interrupted.


class Waits:
    """Checks the interrupts of all waiting calls on one timer.

    With a timer for each call, a thousand waiting calls would keep the event loop busy.
    """

    def __init__(self) -> None:
        self._interrupts: dict[asyncio.Future[None], Interrupt] = {}  # by what wakes each call
        self._timer: asyncio.TimerHandle | None = None

    async def until(self, future: asyncio.Future[Any]) -> None:
        """Return once a future is done, or raise the caller's interrupt and leave it pending."""
        woken = asyncio.get_running_loop().create_future()
        self._interrupts[woken] = interrupt = current_caller.get().interrupt
        self._timer = self._timer or self._check_later()
        try:
            await asyncio.wait([future, woken], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._interrupts[woken]
            if not self._interrupts:
                self._timer.cancel()
                self._timer = None
        if not future.done():
            interrupt.check()

    def _check_later(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(_POLL_SECONDS, self._wake_interrupted)

    def _wake_interrupted(self) -> None:
        self._timer = self._check_later()
        for woken, interrupt in self._interrupts.items():
            try:
                interrupt.check()
            except Error:
                if not woken.done():
                    woken.set_result(None)
