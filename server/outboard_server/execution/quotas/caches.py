"""A bounded cache whose entries count against the quota of the user who made them."""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from outboard_server.execution.quotas.budget import Budget, Charge

_Value = TypeVar("_Value")

_MAX_ENTRIES = 1024


@dataclass(slots=True)
class _Entry(Generic[_Value]):
    value: _Value
    charge: Charge
    spared_until: float


class ChargedCache(Generic[_Value]):
    """A least-recently-used cache. It admits a single entry even if that is past its capacity."""

    def __init__(self, capacity: int, grace: float = 0) -> None:
        """A new entry that has not been used yet survives `forget(budget)` for `grace` seconds."""
        self._capacity = capacity
        self._grace = grace
        self._nbytes = 0
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, _Entry[_Value]] = OrderedDict()

    def get(self, key: Hashable) -> _Value | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            entry.spared_until = 0
            return entry.value

    def share_charge(self, key: Hashable) -> tuple[_Value, Charge] | None:
        """Return the value, and a share of its charge for the caller to release."""
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry.value, entry.charge.share()

    def put(self, key: Hashable, value: _Value, charge: Charge) -> None:
        """Add an entry, which takes a share of the charge."""
        with self._lock:
            if key in self._entries:
                self._drop(key)
            self._entries[key] = _Entry(value, charge.share(), time.monotonic() + self._grace)
            self._nbytes += charge.nbytes
            while len(self._entries) > (1 if self._nbytes > self._capacity else _MAX_ENTRIES):
                self._drop(next(iter(self._entries)))

    def forget(self, budget: Budget | None = None) -> None:
        """Drop the entries that count in a budget, or all."""
        with self._lock:
            for key, entry in list(self._entries.items()):
                is_spared = time.monotonic() < entry.spared_until
                if budget is None or (entry.charge.counts_in(budget) and not is_spared):
                    self._drop(key)

    def _drop(self, key: Hashable) -> None:
        charge = self._entries.pop(key).charge
        self._nbytes -= charge.nbytes
        charge.release()
