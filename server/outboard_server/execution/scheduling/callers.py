"""The call in progress: who pays for it, what it holds, and how it is stopped."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Protocol, Self, TypeVar

from outboard_server.compiler.metering import Meter
from outboard_server.execution.quotas.accounts import Account
from outboard_server.execution.quotas.budget import Charge, Kind, Shortage
from outboard_server.execution.scheduling.interrupt import Interrupt


class Releasable(Protocol):
    def release(self) -> None: ...


_Held = TypeVar("_Held", bound=Releasable)


class Caller:
    """The scope of a call, of one step of a Run stream, or of a job.

    Within its `with` block it is the `current_caller`, on worker threads too. What it holds is
    released when the block ends, however it ends; its threads have always ended by then.
    """

    def __init__(
        self, account: Account, interrupt: Interrupt | None = None, holder: object = None
    ) -> None:
        """The steps of a stream have one `holder`, since a step cannot wait for those behind it."""
        self.account = account
        self.interrupt = interrupt or Interrupt()
        self.holder = holder or self.interrupt
        self.commits = 0  # how often it has taken effect
        self.waiting = ""  # the reason, for as long as it waits for room
        self._held: list[Releasable] = []

    def charge(self, nbytes: int, what: str = "") -> Charge:
        """Take memory until the call ends. Resizing the charge to 0 gives it back sooner."""
        return self.hold(self.account.memory.charge(nbytes, what, Kind.IN_TRANSIT, self.holder))

    def meter(self, what: str) -> Meter:
        """Charge for the working memory of `what`, as it grows, until the call ends."""
        return _meter_for(self.charge(0), what, self.interrupt.check)

    @contextlib.contextmanager
    def metering(self, what: str, yield_point: Callable[[], None] | None = None) -> Iterator[Meter]:
        """Like `meter`, for the length of a block. Work that has a turn gives its yield point."""
        charge = self.charge(0)
        try:
            yield _meter_for(charge, what, yield_point or self.interrupt.check)
        finally:
            self.release(charge)

    def charged(self) -> int:
        return sum([held.nbytes for held in self._held if isinstance(held, Charge)])

    def hand_over(self, nbytes: int) -> None:
        """Stop paying for bytes that a workspace now pays for."""
        for held in self._held:
            if isinstance(held, Charge):
                moved = min(nbytes, held.nbytes)
                held.resize(held.nbytes - moved)
                nbytes -= moved

    def hold(self, held: _Held) -> _Held:
        self._held.append(held)
        return held

    def release(self, held: Releasable) -> None:
        """Let go of something before the call ends."""
        self._held.remove(held)
        held.release()

    def release_all(self) -> None:
        while self._held:
            self._held.pop().release()

    def __enter__(self) -> Self:
        self._token = current_caller.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.release_all()
        current_caller.reset(self._token)
        del self._token


def _meter_for(charge: Charge, what: str, yield_point: Callable[[], None]) -> Meter:
    def reserve(nbytes: int) -> None:
        with contextlib.suppress(Shortage):
            return charge.resize(nbytes, what)
        # The work will be dropped and begun again, so the shortage has to name all that it needs.
        charge.resize(0)
        return charge.resize(nbytes, what)

    return Meter(reserve, yield_point)


current_caller: ContextVar[Caller] = ContextVar("current_caller")
