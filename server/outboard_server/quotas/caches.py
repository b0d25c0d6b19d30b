"""A bounded cache whose entries count against the quota of the user who made them."""

import threading
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from outboard_server.quotas.accounts import Account
from outboard_server.quotas.budget import Charge

_Value = TypeVar("_Value")

_MAX_ENTRIES = 1024


class _Entry(NamedTuple, Generic[_Value]):
    value: _Value
    charge: Charge


class ChargedCache(Generic[_Value]):
    def __init__(self, capacity: int) -> None:
        def weight(entry: _Entry[_Value]) -> int:
            """Bounds the entries in number as well as in bytes, yet lets any single one in."""
            return min(capacity, max(entry.charge.nbytes, capacity // _MAX_ENTRIES))

        self._lock = threading.Lock()
        self._entries: LRUCache[Hashable, _Entry[_Value]] = LRUCache(capacity, weight)

    def get(self, key: Hashable) -> _Value | None:
        try:
            with self._lock:
                return self._entries[key].value
        except KeyError:
            return None

    def put(self, key: Hashable, value: _Value, account: Account, charge: Charge) -> None:
        account.caches.add(self)
        with self._lock:
            self._entries[key] = _Entry(value, charge)

    def forget(self, account: Account | None = None) -> None:
        """Drop an account's entries, or all."""
        with self._lock:
            for key, entry in list(self._entries.items()):
                if account is None or entry.charge.budget is account.memory:
                    del self._entries[key]
