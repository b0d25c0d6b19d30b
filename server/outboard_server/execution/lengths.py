"""Finds the extents that change from one run of a graph to another: its lengths.

A graph's first run is lowered for exactly its shapes. Once it comes with other shapes, the axes
that have differed are left open, and lowering makes templates that serve other lengths too.

Only the runs of one series are compared, so nobody else's shapes decide how a user's graph is
lowered. Series that arrive at the same pattern still share its templates.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

from outboard_kernels.extents import Tape
from outboard_kernels.program import Spec
from outboard_server.compiler.host_gathers import HostTensors
from outboard_server.compiler.segments import Feed
from outboard_server.execution.quotas.accounts import Account
from outboard_server.execution.quotas.budget import Budget, Charge, Kind
from outboard_server.execution.quotas.caches import ChargedCache

_CACHE_BYTES = 64 << 20
_BYTES_PER_TENSOR = 200
# A weight with an open axis gets no copy. So a blob's axes close again once it has kept its shape
# for this many runs, times the number of its changes, since closing them costs a lowering.
_RUNS_TO_SETTLE = 32

BlobSpecs: TypeAlias = tuple[Spec | None, ...]  # of those that a module may read; None if absent
Axes: TypeAlias = frozenset[tuple[int, int]]  # Each is a tensor's position, and one of its axes.
# A signature with some extents left open. It is the only member of a set, which keeps its hash.
Pattern: TypeAlias = frozenset[Hashable]


class Series(NamedTuple):
    """The runs of one module by one user in one workspace."""

    handle: str
    user: str
    workspace: Hashable


class Signature(NamedTuple):
    """All that lowering sees of a run, before it reads any value."""

    handle: str
    copies: tuple[Hashable, ...]  # the conversions whose copies it reads
    feeds: tuple[Feed, ...]
    blobs: BlobSpecs
    open_blob_axes: Axes
    on_host: HostTensors


class Lengths(NamedTuple):
    signature: Signature
    open_feed_axes: Axes
    pattern: Pattern | None  # None while no axis is open
    values: tuple[int, ...]  # of the open axes

    @classmethod
    def of(cls, signature: Signature, open_feed_axes: Axes) -> "Lengths":
        values: list[int] = []
        blank = _replacing(signature, open_feed_axes, values.append)
        return cls(signature, open_feed_axes, frozenset([blank]) if values else None, tuple(values))

    def with_extents(self, tape: Tape) -> Signature:
        """Return the signature with the tape's extents on the open axes."""
        numbers = itertools.count()
        return _replacing(self.signature, self.open_feed_axes, lambda _: tape.length(next(numbers)))


def _replacing(signature: Signature, feed_axes: Axes, replace: Callable[[int], Any]) -> Signature:
    """Return a signature with `replace(extent)` on each open axis, in a fixed order."""

    def within(tensors: Iterable[Spec | None], axes: Axes) -> list[Any]:
        specs: list[Any] = list(tensors)
        for position, axis in sorted(axes):
            dtype, shape = specs[position]
            if shape[axis] > 1:  # An extent of 0 or 1 changes what operators do, so it stays.
                shape = (*shape[:axis], replace(shape[axis]), *shape[axis + 1 :])
            specs[position] = Spec(dtype, shape)
        return specs

    specs = within([feed.spec for feed in signature.feeds], feed_axes)
    feeds = tuple(map(Feed, specs, [feed.on_host for feed in signature.feeds]))
    blobs = tuple(within(signature.blobs, signature.open_blob_axes))
    return signature._replace(feeds=feeds, blobs=blobs)


def _differing(position: int, old: Spec, new: Spec) -> Axes:
    pairs = enumerate(zip(old.shape, new.shape, strict=True))
    return frozenset((position, axis) for axis, (a, b) in pairs if a != b)


class _Feeds(NamedTuple):
    """What a series has been fed."""

    first: list[Spec]
    open_axes: Axes = frozenset()


class _Blobs:
    """Follows the shapes of a series' blobs from run to run."""

    def __init__(self, specs: BlobSpecs) -> None:
        self._specs = specs
        self._runs = 0
        self._open_axes: Axes = frozenset()
        self._changes: Counter[int] = Counter()  # This and the next are by a blob's position.
        self._settles_at: dict[int, int] = {}
        self._lock = threading.Lock()

    def open_axes(self, specs: BlobSpecs) -> Axes:
        with self._lock:
            self._runs += 1
            if specs != self._specs:
                for position, (old, new) in enumerate(zip(self._specs, specs, strict=True)):
                    if old != new:
                        self._note_change(position, old, new)
                self._specs = specs
            for position in [p for p, run in self._settles_at.items() if run <= self._runs]:
                self._close(position)
            return self._open_axes

    def _note_change(self, position: int, old: Spec | None, new: Spec | None) -> None:
        if old and new and (old.dtype, len(old.shape)) == (new.dtype, len(new.shape)):
            self._open_axes |= _differing(position, old, new)
            self._changes[position] += 1
            self._settles_at[position] = self._runs + _RUNS_TO_SETTLE * self._changes[position]
        else:
            self._close(position)

    def _close(self, position: int) -> None:
        self._open_axes = frozenset(axis for axis in self._open_axes if axis[0] != position)
        self._settles_at.pop(position, None)


class Patterns:
    """Remembers which extents have changed in each series."""

    def __init__(self) -> None:
        self._feeds: ChargedCache[_Feeds] = ChargedCache(_CACHE_BYTES)
        self._blobs: ChargedCache[_Blobs] = ChargedCache(_CACHE_BYTES)

    def open_blob_axes(self, series: Series, specs: BlobSpecs, account: Account) -> Axes:
        """Return the axes on which blobs have changed of late. Every run must ask this."""
        if not specs:
            return frozenset()
        if (blobs := self._blobs.get(series)) is None:
            with _charge(len(specs), account) as charge:
                self._blobs.put(series, blobs := _Blobs(specs), charge)
        return blobs.open_axes(specs)

    def lengths_of(self, series: Series, signature: Signature, account: Account) -> Lengths:
        """Return a run's lengths, and open any further axis on which its feeds differ."""
        specs = [feed.spec for feed in signature.feeds]
        kinds = [(dtype, bytes([min(n, 2) for n in shape])) for dtype, shape in specs]
        key = series, *kinds
        first, before = (seen := self._feeds.get(key)) or _Feeds(specs)
        axes = before.union(*map(_differing, itertools.count(), first, specs))
        if seen is None or axes != before:
            with _charge(len(specs), account) as charge:
                self._feeds.put(key, _Feeds(first, axes), charge)
        return Lengths.of(signature, axes)

    def forget(self, budget: Budget | None = None) -> None:
        self._feeds.forget(budget)
        self._blobs.forget(budget)


def _charge(tensors: int, account: Account) -> Charge:
    return account.memory.charge(_BYTES_PER_TENSOR * (1 + tensors), "the plan", Kind.CACHED)
