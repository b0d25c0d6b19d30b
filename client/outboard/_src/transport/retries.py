"""What it takes to send a call again after a lost connection, and have it applied once."""

import itertools
import secrets
import time
from dataclasses import dataclass

from outboard_protocol.errors import UnavailableError

_FIRST_DELAY, _LONGEST_DELAY = 0.01, 1.0
_SECONDS_OF_A_REAL_ATTEMPT = 2.0
_MAX_REAL_ATTEMPTS = 10  # the call itself may be what brings the server down


class ConnectionLost(UnavailableError):
    """Unlike other reasons for being unavailable, this one may pass."""


class Patience:
    """Paces the attempts at one call, and ends them once the server has been away for too long."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._delay = _FIRST_DELAY
        self._attempted_at = time.monotonic()
        self._real_attempts = 0

    def wait(self, error: ConnectionLost) -> None:
        now = time.monotonic()
        if self._deadline is None or now - self._attempted_at > _SECONDS_OF_A_REAL_ATTEMPT:
            self._deadline, self._delay = now + self._seconds, _FIRST_DELAY
            self._real_attempts += 1
        if now >= self._deadline or self._real_attempts > _MAX_REAL_ATTEMPTS:
            raise UnavailableError(str(error)) from None
        time.sleep(self._delay)
        self._delay = min(1.5 * self._delay, _LONGEST_DELAY)
        self._attempted_at = time.monotonic()


@dataclass
class Lane:
    """Numbers the calls of one caller at a time. See CallId in service.proto."""

    name: str
    last_number: int = 0

    def next_number(self) -> int:
        self.last_number += 1
        return self.last_number


class Lanes:
    """One client's lanes. Their names start with its id, by which the server finds them all."""

    def __init__(self) -> None:
        self.client = secrets.token_hex(12)
        self._count = itertools.count()
        self._free: list[Lane] = []

    def take(self) -> Lane:
        try:
            return self._free.pop()
        except IndexError:
            return Lane(f"{self.client}-{next(self._count)}")

    def give_back(self, lane: Lane) -> None:
        self._free.append(lane)


class Marks:
    """The latest state that this client has seen of each workspace."""

    def __init__(self) -> None:
        self._by_workspace: dict[str, str] = {}

    def of(self, workspace: str) -> str:
        return self._by_workspace.get(workspace, "")

    def note(self, workspace: str, mark: str) -> None:
        """Answers on different threads may come out of order."""
        (era, _, number), (old_era, _, old) = (
            mark.rpartition("."),
            self.of(workspace).rpartition("."),
        )
        if mark and (era != old_era or (len(number), number) > (len(old), old)):
            self._by_workspace[workspace] = mark

    def forget(self, workspace: str) -> None:
        self._by_workspace.pop(workspace, None)
