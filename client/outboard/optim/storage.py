"""An optimizer's blobs: finds those that exist, and creates the rest in one transaction."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from outboard._src import ops
from outboard._src.state import partial_state, require_shape, require_untraced
from outboard._src.tensor import Tensor
from outboard._src.tracing.guards import Guard
from outboard._src.tracing.trace import current_trace
from outboard._src.workspace import Workspace
from outboard.optim import records
from outboard.optim.precision import INITIAL_SCALE, wide_dtype
from outboard.optim.records import Record
from outboard_protocol.errors import (
    BlobNotFoundError,
    DtypeError,
    InvalidArgumentError,
    quoted,
    suggestion,
)
from outboard_protocol.wire import TensorSpec

# This is the `lr=` with which the process last built each optimizer, by server, workspace and key.
_built: dict[tuple[str, str, str], float] = {}

_EMPTY = np.zeros(0, np.float32)
_COUNTERS = ("steps", "finite_streak", "skipped_steps")


class Storage:
    """The blobs of one optimizer. Opening them again with the same arguments writes nothing.

    `moments` names the moments of each parameter. With `counts_updates`, the vector "missed" says
    by how many the updates of each parameter fall short of the optimizer's steps: it grows when a
    step leaves the parameter out, and is negative for moments that were copied from another.
    """

    def __init__(
        self,
        ws: Workspace,
        name: str,
        lr: float,
        moments: Mapping[str, Sequence[str]],
        *,
        counts_updates: bool,
        accumulates: bool,
    ) -> None:
        self._owner = f"the optimizer {name!r}"
        require_untraced(self._owner)
        self._ws, self._name, self._lr, self._moments = ws, name, lr, moments
        self._counts_updates, self._accumulates = counts_updates, accumulates
        self.resumed = self.open()

    def open(self) -> bool:
        """Find or create the blobs, and return whether the optimizer already existed."""
        self._blobs = self._ws.blobs()
        self.specs = {parameter: self._spec_of(parameter) for parameter in self._moments}
        self._needed: set[str] = set()
        self._writes: dict[str, Callable[[], Any]] = {}  # by blob; traced as one function

        parameters, related = sorted(self._moments), self._related()
        same = next((r for r in related if self._is_described_by(r)), None)
        self.record = same or records.new_record(self._blobs, self._name, parameters, related)
        self._resumes = same is not None and self._is_whole(same)
        before = self.record.encode().tobytes()

        self._plan_parameters([r for r in related if r is not same and self._is_whole(r)])
        self._plan_own_blobs()
        if self.record.encode().tobytes() != before:
            self._writes[self.record.blob("record")] = self.record.encode
        if self._writes:
            self._ws.function(self._write)()
        self._key = self._ws._remote.connection.address, self._ws.name, self.record.key
        _built[self._key] = self._lr
        return self._resumes

    def require_current(self) -> None:
        """Raise if the optimizer was rebuilt with another `lr=`, and guard a trace against it."""
        if (later := _built[self._key]) != self._lr:
            raise InvalidArgumentError(
                f"{self._owner} with lr={self._lr} has been built again with lr={later}, and that "
                "one has taken over its state; if they are meant to be two, give each a name="
            )
        if trace := current_trace():
            trace.guards.append(Guard("lr=", functools.partial(_built.get, self._key)))

    def check(self) -> None:
        """Make sure that the blobs still exist and belong to this optimizer, or open them again."""
        self.require_current()
        # A checkpoint may have been restored, a model replaced, or a parameter's dtype changed.
        blobs = self._ws._remote.blobs()
        if not (self._needed <= blobs.keys() and self.specs.items() <= blobs.items()):
            _untraced(self.open)
        if trace := current_trace():  # Another spec must lead to a new trace, and so to this check.
            trace.assumptions.fixed_blobs.update(self._needed, self.specs)

    def loss_scale(self) -> Tensor:
        """Return the loss scale. Its blob is empty until some process first calls this.

        An update can thus tell from the blob's shape whether gradients may have overflowed. That
        costs nothing at run time, since the server compiles a graph for the shapes of its blobs.
        """
        started = self.record.blob("scales_loss")
        if current_trace() or started not in self._ws:
            self.check()
            if started not in self._ws:
                _untraced(self._ws.function(self._start_scaling))
        if current_trace():
            self._ws[started]  # Restoring an earlier checkpoint then leads to a new trace.
        return self._ws[self.record.blob("loss_scale")]

    def has_master(self, parameter: str) -> bool:
        """Return whether the parameter has a float32 copy, as 16 bits would lose small updates."""
        return self.specs[parameter].dtype.itemsize == 2

    def _start_scaling(self) -> None:
        self._ws[self.record.blob("loss_scale")] = np.float32(INITIAL_SCALE)
        self._ws[self.record.blob("scales_loss")] = _EMPTY

    def _spec_of(self, parameter: str) -> TensorSpec:
        if parameter not in self._blobs:
            hint = suggestion(parameter, self._blobs)
            raise BlobNotFoundError(f"there is no blob {quoted(parameter)}{hint}")
        spec = self._blobs[parameter]
        if spec.dtype.kind in "biu":
            raise DtypeError(f"only floats can be trained, and {quoted(parameter)} is {spec.dtype}")
        return spec

    def _related(self) -> list[Record]:
        """Return the stored optimizers of this name that have any of these parameters."""
        ws, blobs, name = self._ws, self._blobs, self._name
        stored = records.stored_records(ws, blobs, name)
        related = [r for r in stored if not self._moments.keys().isdisjoint(r.parameters)]

        # Moments that no record accounts for were stored by the first release.
        plain = Record("", name, [])
        recorded = {p for record in related if record.label == name for p in record.parameters}
        rest = [p for p in sorted(self._moments) if plain.blob("member", p) not in blobs]
        with_moments = [p for p in rest if p not in recorded and self._has_moments(plain, p)]
        members = [p for p in rest if p in with_moments or not self._moments[p]]
        released = records.released_record(ws, blobs, name, members, stored) if members else None
        if with_moments and not released:
            moment = plain.blob(self._moments[with_moments[0]][0], with_moments[0])
            raise partial_state(self._owner, moment, plain.blob("steps", min(self._moments)))
        if released and (with_moments or self._is_described_by(released)):
            related.append(released)
        return related

    def _is_described_by(self, record: Record) -> bool:
        if record.lr is None and record.blob("record") in self._blobs:
            return False  # Another optimizer has taken over this state of the first release.
        return record.parameters == sorted(self._moments) and record.anchor == min(self._moments)

    def _is_whole(self, record: Record) -> bool:
        return record.lr is None or self._blobs.keys() >= set(record.markers())

    def _has_moments(self, record: Record, parameter: str) -> bool:
        blobs = [record.blob(moment, parameter) for moment in self._moments[parameter]]
        found = [blob for blob in blobs if blob in self._blobs]
        for blob in found:
            require_shape(self._owner, blob, self._blobs[blob].shape, self.specs[parameter].shape)
        if found and found != blobs:
            raise partial_state(self._owner, found[0], min(set(blobs) - set(found)))
        return bool(found)

    def _plan_parameters(self, others: Sequence[Record]) -> None:
        record = self.record
        if not self._resumes:
            record.seen, record.steps = {}, 0
        sources = {parameter: self._source_of(parameter, others) for parameter in record.parameters}
        for parameter, source in sources.items():
            for moment in self._moments[parameter]:
                self._plan_state(moment, parameter, source)
            if self.has_master(parameter):
                self._plan_state("master", parameter, source)
            if self._accumulates:
                self._plan_state("gradient_sum", parameter, record if self._resumes else None)
                self._plan_default(record.blob("has_gradient", parameter), np.False_)
        if any(source not in (record, None) for source in sources.values()):
            record.seen = {other.key: other.steps for other in others if other.steps}
        if self._counts_updates:
            missed = record.blob("missed")
            self._plan_default(missed, np.zeros(len(sources), np.int64))
            if any(source is not record for source in sources.values()):
                self._writes[missed] = functools.partial(self._missed, sources)

    def _source_of(self, parameter: str, others: Sequence[Record]) -> Record | None:
        """Return the optimizer, this or another, whose state of the parameter is to go on."""
        holders = [
            other
            for other in others
            if parameter in other.parameters and self._has_state(other, parameter) and other.steps
        ]
        if self._resumes and self._has_state(self.record, parameter):
            later = list(filter(self.record.is_behind, holders))
            return records.latest(later) if later else self.record
        if not holders and self._resumes and not self._moments[parameter]:
            return self.record
        return records.latest(holders) if holders else None

    def _has_state(self, record: Record, parameter: str) -> bool:
        if self._moments[parameter]:
            return self._has_moments(record, parameter)
        return record.blob("master", parameter) in self._blobs

    def _plan_state(self, part: str, parameter: str, source: Record | None) -> None:
        blob, (dtype, shape) = self.record.blob(part, parameter), self.specs[parameter]
        self._needed.add(blob)
        if source and (held := source.blob(part, parameter)) in self._blobs:
            require_shape(self._owner, held, self._blobs[held].shape, shape)
            if held != blob:
                self._writes[blob] = functools.partial(self._ws.__getitem__, held)
        else:
            self._writes[blob] = functools.partial(ops.zeros, shape, wide_dtype(dtype))

    def _missed(self, sources: Mapping[str, Record | None]) -> Tensor:
        updates = [self._updates(source, name) if source else 0 for name, source in sources.items()]
        steps = self._ws[self.record.blob("steps")] if self._resumes else 0
        return steps - ops.stack(updates).astype(np.int64)

    def _updates(self, source: Record, parameter: str) -> Tensor | int:
        if source.lr is None or source.blob("missed") not in self._blobs:
            return source.steps
        updates = self._ws[source.blob("steps")] - self._ws[source.blob("missed")]
        return updates[source.parameters.index(parameter)]

    def _plan_own_blobs(self) -> None:
        record = self.record
        for part in (*_COUNTERS, "accumulated") if self._accumulates else _COUNTERS:
            self._plan_default(record.blob(part), np.int64(0))
        if record.blob("scales_loss") not in self._blobs:
            self._plan_default(record.blob("loss_scale"), _EMPTY)
        for marker in record.markers():
            self._plan_default(marker, _EMPTY)
        if record.lr != self._lr or not self._resumes or record.blob("lr") not in self._blobs:
            record.lr = self._lr
            self._writes[record.blob("lr")] = _constant(np.float64(self._lr))

    def _plan_default(self, blob: str, value: Any) -> None:
        self._needed.add(blob)
        if not (self._resumes and blob in self._blobs):
            self._writes[blob] = _constant(value)

    def _write(self) -> None:
        values = {blob: make() for blob, make in self._writes.items()}
        for blob, value in values.items():
            self._ws[blob] = value


def _constant(value: Any) -> Callable[[], np.ndarray]:
    return functools.partial(np.asarray, value)


def _untraced(action: Callable[[], Any]) -> None:
    contextvars.Context().run(action)
