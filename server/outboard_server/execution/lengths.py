"""Finds the extents that change from one run of a graph to another: its lengths.

A graph's first run is lowered for exactly its shapes. Once it comes with other shapes, the axes
that have differed are left open, and lowering makes templates that serve other lengths too.
"""

import itertools
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from outboard_kernels.extents import Tape
from outboard_kernels.program import Spec
from outboard_server.compiler.segments import Feed
from outboard_server.execution.quotas.accounts import Account
from outboard_server.execution.quotas.budget import Budget, Kind
from outboard_server.execution.quotas.caches import ChargedCache

_CACHE_BYTES = 64 << 20
_BYTES_PER_TENSOR = 200

# A module's handle with the conversions whose copies it reads, whether its outputs are held, its
# feeds, and the spec of each blob that it may read, or None if that does not exist.
Signature: TypeAlias = tuple[Hashable, bool, tuple[Feed, ...], tuple[Spec | None, ...]]
# A signature with some extents left open. It is the only member of a set, which keeps its hash.
Pattern: TypeAlias = frozenset[Hashable]


class Lengths(NamedTuple):
    signature: Signature
    pattern: Pattern | None  # None while no extent has changed
    is_open: tuple[bool, ...]  # for each axis of each of the signature's tensors
    values: tuple[int, ...]  # of the open axes

    def with_extents(self, tape: Tape) -> tuple[list[Feed], list[Spec | None]]:
        """Return the signature's feeds and specs, with the tape's extents on the open axes."""
        is_open, extents = iter(self.is_open), map(tape.length, itertools.count())

        def opened(spec: Spec) -> Spec:
            return Spec(
                spec.dtype, tuple(next(extents) if next(is_open) else n for n in spec.shape)
            )

        _, _, feeds, specs = self.signature
        return [Feed(opened(spec), on_host) for spec, on_host in feeds], [
            spec and opened(spec) for spec in specs
        ]


class _Seen(NamedTuple):
    extents: tuple[int | None, ...]  # None stands for one that has changed.
    pattern: Pattern | None


class Patterns:
    """Remembers which extents of each graph have changed."""

    def __init__(self) -> None:
        self._seen: ChargedCache[_Seen] = ChargedCache(_CACHE_BYTES)

    def lengths_of(self, signature: Signature, account: Account) -> Lengths:
        """Return a run's lengths, and open any further axis on which it differs from the others."""
        handle, hold, feeds, specs = signature
        tensors = [*(feed.spec for feed in feeds), *filter(None, specs)]
        now = [extent for spec in tensors for extent in spec.shape]
        # An extent of 0 or 1 changes what operators do, so it is never left open.
        family = (
            handle,
            hold,
            tuple([feed.on_host for feed in feeds]),
            tuple([spec is None for spec in specs]),
            tuple([(spec.dtype, len(spec.shape)) for spec in tensors]),
            bytes([min(extent, 2) for extent in now]),
        )
        seen = self._seen.get(family)
        before = seen.extents if seen else now
        extents = tuple([n if n == old else None for n, old in zip(now, before, strict=True)])
        if seen is None or seen.extents != extents:
            seen = _Seen(extents, frozenset([(family, extents)]) if seen else None)
            nbytes = _BYTES_PER_TENSOR * (1 + len(tensors))
            with account.memory.charge(nbytes, "the plan", Kind.CACHED) as charge:
                self._seen.put(family, seen, charge)
        is_open = tuple([extent is None for extent in extents])
        return Lengths(signature, seen.pattern, is_open, tuple(itertools.compress(now, is_open)))

    def forget(self, budget: Budget | None = None) -> None:
        self._seen.forget(budget)
