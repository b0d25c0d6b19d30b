"""Each user's quotas of memory, disk and open calls."""

import contextlib
from collections.abc import Iterator

from outboard_protocol.errors import LimitError
from outboard_server.execution.quotas.budget import Budget, QuotaShortage

MAX_OPEN_CALLS = 4096  # for each user


class Account:
    def __init__(self, user: str, memory_quota: int, disk_quota: int, host: Budget) -> None:
        self.user = user
        self.host = host
        self.memory = Budget(f"{user}'s memory quota", memory_quota, QuotaShortage, within=host)
        self.disk = Budget(f"{user}'s disk quota", disk_quota, QuotaShortage)
        self.open_calls = 0

    @contextlib.contextmanager
    def counting_call(self) -> Iterator[None]:
        if self.open_calls >= MAX_OPEN_CALLS:
            raise LimitError(f"{self.user} has {MAX_OPEN_CALLS:,} calls and streams open already")
        self.open_calls += 1
        try:
            yield
        finally:
            self.open_calls -= 1


class Accounts:
    def __init__(self, memory_quota: int, disk_quota: int, host: Budget) -> None:
        """The two quotas apply to users who have none of their own."""
        self.memory_quota, self.disk_quota = memory_quota, disk_quota
        self.host = host
        self._by_user: dict[str, Account] = {}

    def of(self, user: str) -> Account:
        return self._by_user.get(user) or self._by_user.setdefault(
            user, Account(user, self.memory_quota, self.disk_quota, self.host)
        )

    def all(self) -> list[Account]:
        return list(self._by_user.values())
