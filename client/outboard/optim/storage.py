"""An optimizer's blobs: finds those that exist, and creates the rest in one transaction."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from outboard import ops
from outboard.errors import (
    BlobNotFoundError,
    DtypeError,
    InvalidArgumentError,
    quoted,
    suggestion,
)
from outboard.optim import counts, records
from outboard.optim.precision import INITIAL_SCALE, wide_dtype
from outboard.optim.records import Record
from outboard.state import partial_state, require_shape, require_untraced
from outboard.wire import TensorSpec
from outboard.workspace import Workspace

# The `lr=` with which this process last built each optimizer, by `_key`.
_built: dict[tuple[str, str, str], float] = {}

_COUNTERS = {
    "steps": np.int64(0),
    "loss_scale": np.float32(INITIAL_SCALE),
    "finite_streak": np.int64(0),
    "skipped_steps": np.int64(0),
}


class Storage:
    """The blobs of one optimizer. Opening them again with the same arguments writes nothing.

    `moments` names the moments of each parameter. With `counts_updates`, there are also counts
    of each parameter's updates, as `outboard.optim.counts` describes.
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
        """Find or create the blobs, and say whether the optimizer was there."""
        self._blobs = self._ws.blobs()
        self.specs = {parameter: self._spec_of(parameter) for parameter in self._moments}
        self._needed: set[str] = set()
        self._writes: dict[str, Callable[[], Any]] = {}  # to be traced, as one function
        parameters = set(self._moments)

        stored = records.stored_records(self._ws, self._blobs, self._name)
        related = [record for record in stored if record.parameters & parameters]
        continued = self._continued(related)
        record = continued or records.new_record(self._blobs, self._name, min(parameters), related)
        self.record, before = record, record.encode().tobytes()

        self._plan_parameters(related)
        self._plan_own_blobs()
        if record.encode().tobytes() != before:
            self._writes[record.blob("record")] = record.encode
        if self._writes:
            self._ws.function(self._write)()
        _built[self._key(record)] = self._lr
        return continued is not None

    def check(self) -> None:
        """Make sure that the blobs are still this optimizer's, before a step is traced."""
        if (later := _built[self._key(self.record)]) != self._lr:
            raise InvalidArgumentError(
                f"{self._owner} with lr={self._lr} has been built again with lr={later}, and that "
                "one has taken over its state; if they are meant to be two, give each a name="
            )
        # An older checkpoint may have been restored, or a parameter fed in another dtype.
        blobs = self._ws.blobs()
        if not (self._needed <= blobs.keys() and self.specs.items() <= blobs.items()):
            contextvars.Context().run(self.open)  # outside the trace

    def has_master(self, parameter: str) -> bool:
        """Whether the parameter has 16 bits, too few to add a small step to, and so a wide copy."""
        return self.specs[parameter].dtype.itemsize == 2

    def _key(self, record: Record) -> tuple[str, str, str]:
        return self._ws._remote.connection.address, self._ws.name, record.blob("record")

    def _spec_of(self, parameter: str) -> TensorSpec:
        if parameter not in self._blobs:
            hint = suggestion(parameter, self._blobs)
            raise BlobNotFoundError(f"there is no blob {quoted(parameter)}{hint}")
        spec = self._blobs[parameter]
        if spec.dtype.kind in "biu":
            raise DtypeError(f"only floats can be trained, and {quoted(parameter)} is {spec.dtype}")
        return spec

    def _continued(self, related: Sequence[Record]) -> Record | None:
        plain = Record("", self._name)
        recorded = set().union(*(r.parameters for r in related if r.label == self._name))
        unrecorded = [p for p in self._moments if p not in recorded and self._has_moments(plain, p)]
        found = records.unrecorded_optimizer(
            self._ws, self._blobs, self._name, self._moments, unrecorded
        )
        return records.continued_by(
            set(self._moments),
            self._lr,
            [*related, found] if found else related,
            self._steps_of,
            lambda record: self._key(record) in _built,
        )

    def _steps_of(self, record: Record) -> int:
        blob = record.blob("steps")
        return int(self._ws.fetch(blob)) if blob in self._blobs else 0

    def _has_moments(self, record: Record, parameter: str) -> bool:
        blobs = [record.blob(moment, parameter) for moment in self._moments[parameter]]
        found = [blob for blob in blobs if blob in self._blobs]
        for blob in found:
            require_shape(self._owner, blob, self._blobs[blob].shape, self.specs[parameter].shape)
        if found and found != blobs:
            raise partial_state(self._owner, found[0], min(set(blobs) - set(found)))
        return bool(found)

    def _plan_parameters(self, related: Sequence[Record]) -> None:
        record, known = self.record, self.record.parameters
        # The parameters of a new cohort, each with the number of updates that it has had.
        joining: dict[str, Callable[[], Any]] = {}
        for parameter in self._moments:
            has_moments = self._has_moments(record, parameter)
            if not has_moments and (self._moments[parameter] or parameter not in known):
                joining[parameter] = self._plan_moments(parameter, related)
            elif parameter not in known:  # Its moments are from before there was a record.
                if record.unrecorded_steps is None:
                    moment = record.blob(self._moments[parameter][0], parameter)
                    raise partial_state(self._owner, moment, record.blob("steps"))
                joining[parameter] = _constant(np.int64(record.unrecorded_steps))
            self._needed.update(record.blob(part, parameter) for part in self._moments[parameter])
            if self.has_master(parameter):
                self._plan_zeros("master", parameter)
            if self._accumulates:
                self._plan_zeros("gradient_sum", parameter)
                self._plan_default(record.blob("has_gradient", parameter), np.False_)
        if joining:
            record.cohorts.append(list(joining))
        if self._counts_updates:
            for number, cohort in enumerate(record.cohorts):
                self._plan_default(counts.blob(record, number), np.zeros(len(cohort), np.int64))
            if joining:
                number = len(record.cohorts) - 1
                self._writes[counts.blob(record, number)] = lambda: counts.initial(
                    number, [updates() for updates in joining.values()]
                )

    def _plan_moments(self, parameter: str, related: Sequence[Record]) -> Callable[[], Any]:
        """Start from zeros, or from copies of another optimizer's. Gives their count of updates."""
        ws, moments = self._ws, self._moments[parameter]
        donors = [r for r in related if parameter in r.parameters]
        donors = [donor for donor in donors if self._has_moments(donor, parameter)]
        if not donors:
            for moment in moments:
                self._plan_zeros(moment, parameter)
            return _constant(np.int64(0))
        donor = max(donors, key=self._steps_of)
        for moment in moments:
            copy = functools.partial(ws.__getitem__, donor.blob(moment, parameter))
            self._writes[self.record.blob(moment, parameter)] = copy
        return lambda: counts.of_parameter(ws, donor, parameter)

    def _plan_own_blobs(self) -> None:
        record = self.record
        for part, value in _COUNTERS.items():
            self._plan_default(record.blob(part), value)
        if self._accumulates:
            self._plan_default(record.blob("accumulated"), np.int64(0))
        if record.lr != self._lr or record.blob("lr") not in self._blobs:
            record.lr = self._lr
            self._writes[record.blob("lr")] = _constant(np.float64(self._lr))

    def _plan_default(self, blob: str, value: Any) -> None:
        self._needed.add(blob)
        if blob not in self._blobs:
            self._writes[blob] = _constant(value)

    def _plan_zeros(self, part: str, parameter: str) -> None:
        blob, (dtype, shape) = self.record.blob(part, parameter), self.specs[parameter]
        self._needed.add(blob)
        if blob in self._blobs:
            require_shape(self._owner, blob, self._blobs[blob].shape, shape)
        else:
            self._writes[blob] = functools.partial(ops.zeros, shape, wide_dtype(dtype))

    def _write(self) -> None:
        for blob, make in self._writes.items():
            self._ws[blob] = make()


def _constant(value: Any) -> Callable[[], np.ndarray]:
    return functools.partial(np.asarray, value)
