"""What each user may hold, and who is calling."""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from outboard.errors import LimitError, QuotaError
from outboard_server.quotas.budget import Budget, Charge

MAX_OPEN_CALLS = 4096  # of one user


class Cache(Protocol):
    def forget(self, account: "Account") -> None:
        """Drop the entries that are charged to this account."""


class Account:
    def __init__(self, user: str, memory_quota: int, disk_quota: int) -> None:
        self.user = user
        self.memory = Budget(f"{user}'s memory quota", memory_quota, QuotaError)
        self.disk = Budget(f"{user}'s disk quota", disk_quota, QuotaError)
        self.open_calls = 0
        self.caches: weakref.WeakSet[Cache] = weakref.WeakSet()
        self.memory.reclaim = self._empty_caches
        self._runs: weakref.WeakSet[Charge] = weakref.WeakSet()

    @contextlib.contextmanager
    def counting_call(self) -> Iterator[None]:
        if self.open_calls >= MAX_OPEN_CALLS:
            raise LimitError(f"{self.user} has {MAX_OPEN_CALLS:,} calls and streams open already")
        self.open_calls += 1
        try:
            yield
        finally:
            self.open_calls -= 1

    def charge_for_run(self, nbytes: int) -> Charge | None:
        """None if it will fit once the user's other runs have ended."""
        excess = self.memory.used + nbytes - self.memory.limit
        if excess > 0 and excess <= sum(charge.nbytes for charge in list(self._runs)):
            return None
        self._runs.add(charge := self.memory.charge(nbytes, "the run"))
        return charge

    def _empty_caches(self) -> None:
        for cache in list(self.caches):
            cache.forget(self)


class Accounts:
    def __init__(self, memory_quota: int, disk_quota: int) -> None:
        """With the quotas of users who have none of their own."""
        self.memory_quota, self.disk_quota = memory_quota, disk_quota
        self._by_user: dict[str, Account] = {}

    def of(self, user: str) -> Account:
        return self._by_user.get(user) or self._by_user.setdefault(
            user, Account(user, self.memory_quota, self.disk_quota)
        )

    def all(self) -> list[Account]:
        return list(self._by_user.values())


@dataclass
class Caller:
    """Who pays for the work in progress. What `held` holds is given back when the call ends."""

    account: Account
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


current_caller: ContextVar[Caller] = ContextVar("current_caller")
