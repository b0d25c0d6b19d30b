"""A device's copies of converted weights, each of which lasts as long as its blobs' values."""

import collections
import functools
import math
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from outboard_protocol.errors import OutOfMemoryError
from outboard_server.execution.conversions.finding import Conversion
from outboard_server.execution.quotas.accounts import Account
from outboard_server.execution.quotas.budget import Budget, Charge, Kind
from outboard_server.execution.quotas.caches import ChargedCache
from outboard_server.execution.residency import DeviceMemory, ManagedTensor, Version
from outboard_server.execution.scheduling.callers import forget_frames

# A weight gets its copy after one run has converted it. But if a step has assigned the weight, or
# memory has been short, that may soon happen again, and so this many runs must come first.
_RUNS_AFTER_A_SETBACK = 32
_REMEMBERED_CHOICES = 4
_CACHE_BYTES = 64 << 20
_BYTES_PER_CONVERSION = 4000

Blobs = Mapping[Any, ManagedTensor]


@dataclass
class _Wanted:
    """The conversions that lowering has found in the module of one series."""

    conversions: dict[Conversion, None]  # an ordered set
    # Each choice of copies needs a plan of its own, so a choice is followed only when it recurs.
    choices: collections.deque[tuple[Conversion, ...]] = field(
        default_factory=lambda: collections.deque(maxlen=_REMEMBERED_CHOICES)
    )


@dataclass(slots=True)
class _Entry:
    """One conversion of particular values."""

    versions: list[weakref.ref[Version]]  # of its blobs
    runs_to_wait: int
    copy: tuple[ManagedTensor, Charge] | None = None

    def drop(self) -> None:
        if copy := self.copy:
            copy[1].kind = Kind.IN_TRANSIT  # A run may still be reading it, and then holds it.
        self.copy, self.runs_to_wait = None, _RUNS_AFTER_A_SETBACK


class Copies:
    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        memory.drop_copies = functools.partial(self.drop, None)
        self._wanted: ChargedCache[_Wanted] = ChargedCache(_CACHE_BYTES)  # by the `key` of runs
        self._lock = threading.Lock()
        # An entry goes with the value of its first blob, or when no plan needs its conversion.
        self._entries: weakref.WeakKeyDictionary[
            Version, weakref.WeakKeyDictionary[Conversion, _Entry]
        ] = weakref.WeakKeyDictionary()

    def want(
        self, key: Hashable, found: Iterable[Conversion], blobs: Blobs, account: Account
    ) -> None:
        """Note the conversions on one path through a module, beside those on its other paths.

        Runs have the same `key` if they are of one series, and have the same axes of blobs open.
        """
        earlier = wanted.conversions if (wanted := self._wanted.get(key)) else {}
        if new := [conversion for conversion in found if conversion not in earlier]:
            wanted = _Wanted(dict.fromkeys([c for c in earlier if _sources(c, blobs)] + new))
            wanted.choices.append(tuple(wanted.conversions))
            nbytes = _BYTES_PER_CONVERSION * len(wanted.conversions)
            with account.memory.charge(nbytes, "the plan", Kind.CACHED) as charge:
                self._wanted.put(key, wanted, charge)

    def for_run(
        self,
        key: Hashable,
        blobs: Blobs,
        account: Account,
        convert: Callable[[Conversion], ManagedTensor],
    ) -> dict[Conversion, ManagedTensor]:
        """Return the copies that a run is to read, and first make those that are due and fit."""
        if (wanted := self._wanted.get(key)) is None:
            return {}
        due = {c: entry for c, entry in self._entries_of(wanted, blobs) if entry.runs_to_wait <= 0}
        if due and tuple(due) not in wanted.choices:
            wanted.choices.append(tuple(due))
            return {}
        copies = {c: copy[0] for c, entry in due.items() if (copy := entry.copy)}
        if len(copies) == len(due):
            return copies
        missing = [conversion for conversion in due if conversion not in copies]
        nbytes = sum(conversion.result.nbytes for conversion in missing)
        is_on_gpu = self._memory.backend.has_own_memory
        try:
            self._memory.budget.require(nbytes, "converted weights")
            account.memory.require(nbytes, "converted weights", alone=is_on_gpu)
            for conversion in missing:
                copies[conversion] = tensor = convert(conversion)
                charge = account.memory.charge(tensor.nbytes, "", Kind.CACHED, alone=is_on_gpu)
                weakref.finalize(tensor, charge.release).atexit = False
                due[conversion].copy = tensor, charge
        except (OutOfMemoryError, MemoryError) as error:
            forget_frames(error)
            for conversion in missing:
                due[conversion].drop()
            return {}
        return {conversion: copies[conversion] for conversion in due}

    def count_run(self, key: Hashable, blobs: Blobs, copies_read: int) -> None:
        """Note that a run has ended well. An attempt that gave up is no sign of steady weights."""
        if (wanted := self._wanted.get(key)) and copies_read < len(wanted.conversions):
            for _, entry in self._entries_of(wanted, blobs):
                entry.runs_to_wait -= 1

    def give_up(self, key: Hashable, blobs: Blobs) -> None:
        """Drop the copies that such runs read, since these fit only without them."""
        if wanted := self._wanted.get(key):
            for _, entry in self._entries_of(wanted, blobs):
                entry.drop()

    def drop(
        self, budget: Budget | None, nbytes: float = math.inf, spared: Container[ManagedTensor] = ()
    ) -> bool:
        """Drop this many bytes of the copies that count in a budget, or of all, the idlest first.

        Return whether there were any.
        """
        with self._lock:
            entries = [entry for some in self._entries.values() for entry in some.values()]
        candidates = [
            (copy[0], entry)
            for entry in entries
            if (copy := entry.copy)
            and copy[0] not in spared
            and (budget is None or copy[1].counts_in(budget))
        ]
        for tensor, entry in sorted(candidates, key=lambda candidate: candidate[0].used_at):
            if nbytes > 0:
                nbytes -= tensor.nbytes
                entry.drop()
        return bool(candidates)

    def drop_those_of(self, blobs: Iterable[ManagedTensor]) -> None:
        with self._lock:
            for blob in blobs:
                for entry in self._entries.get(blob.version, {}).values():
                    entry.drop()

    def forget(self, budget: Budget | None = None) -> None:
        self.drop(budget)
        self._wanted.forget(budget)

    def _entries_of(self, wanted: _Wanted, blobs: Blobs) -> Iterator[tuple[Conversion, _Entry]]:
        """Yield each conversion with its entry for the values that the blobs have now."""
        for conversion in wanted.conversions:
            if sources := _sources(conversion, blobs):
                versions = [weakref.ref(source.version) for source in sources]
                with self._lock:
                    if (entries := self._entries.get(first := sources[0].version)) is None:
                        entries = self._entries[first] = weakref.WeakKeyDictionary()
                    if (entry := entries.get(conversion)) is None or entry.versions != versions:
                        is_trained = any(source.version.is_update for source in sources)
                        wait = _RUNS_AFTER_A_SETBACK if is_trained else 1
                        entry = entries[conversion] = _Entry(versions, wait)
                yield conversion, entry


def _sources(conversion: Conversion, blobs: Blobs) -> list[ManagedTensor]:
    """Return a conversion's blobs, or none unless all of them have the specs that it expects."""
    sources = [blobs[name] for name in conversion.segment.arguments if name in blobs]
    return sources if tuple([source.spec for source in sources]) == conversion.specs else []
