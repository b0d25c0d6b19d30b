"""Which of a workspace's stored optimizers, if any, a newly built one continues.

A script does not say so, and between two runs its author may edit the rate or add and drop
parameters. So each stored optimizer has a record, and the closest related one is chosen.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from outboard.workspace import Workspace


@dataclass
class Record:
    """Describes one stored optimizer. It is kept as JSON in the blob "ANCHOR/LABEL.record"."""

    anchor: str  # the parameter beside which the rate and the counters lie
    label: str  # its name, with a number if another optimizer of that name shares a parameter
    lr: float | None = None  # as it was last built with, whatever has been set since
    # All the parameters that it has ever had. Those that were added together are one cohort.
    cohorts: list[list[str]] = field(default_factory=list)
    # If it once had no record, the steps that it had taken when it got one.
    unrecorded_steps: int | None = None

    @property
    def parameters(self) -> set[str]:
        return set().union(*self.cohorts)

    def blob(self, part: str, parameter: str | None = None) -> str:
        """The name of a part of a parameter's state or, without one, of the optimizer's own."""
        return f"{parameter or self.anchor}/{self.label}.{part}"

    def slots(self) -> dict[str, tuple[int, int]]:
        """Each parameter's cohort, and its position there. If it was added twice, the later."""
        return {
            name: (number, position)
            for number, cohort in enumerate(self.cohorts)
            for position, name in enumerate(cohort)
        }

    def encode(self) -> np.ndarray:
        return np.frombuffer(json.dumps(dataclasses.asdict(self)).encode(), np.uint8)


def stored_records(ws: Workspace, blobs: Collection[str], name: str) -> list[Record]:
    """The records of the optimizers of this name, except those whose counter has been deleted."""
    pattern = re.compile(rf"(.+/{re.escape(name)}(?:#\d+)?)\.record", re.DOTALL)
    return [
        Record(**json.loads(ws.fetch(blob).tobytes()))
        for blob in blobs
        if (match := pattern.fullmatch(blob)) and f"{match[1]}.steps" in blobs
    ]


def unrecorded_optimizer(
    ws: Workspace,
    blobs: Collection[str],
    name: str,
    parameters: Collection[str],
    with_moments: Collection[str],
) -> Record | None:
    """A record for the optimizer of these parameters that has its state stored, but no record.

    The first release stored optimizers so, with the counter beside the alphabetically first
    parameter. `with_moments` are the parameters that have moments which no record accounts for.
    """
    suffix = f"/{name}.steps"
    anchors = [blob.removesuffix(suffix) for blob in blobs if blob.endswith(suffix)]
    anchors = [anchor for anchor in anchors if Record(anchor, name).blob("record") not in blobs]
    if with_moments:
        anchor = max((anchor for anchor in anchors if anchor <= min(with_moments)), default=None)
    else:
        anchor = min(set(anchors).intersection(parameters), default=None)
    if anchor is None:
        return None
    members = with_moments or [parameter for parameter in parameters if parameter >= anchor]
    steps = int(ws.fetch(anchor + suffix))
    return Record(anchor, name, cohorts=[sorted(members)], unrecorded_steps=steps)


def continued_by(
    parameters: set[str],
    lr: float,
    records: Sequence[Record],
    steps_of: Callable[[Record], int],
    was_built_here: Callable[[Record], bool],
) -> Record | None:
    """The record of the optimizer that one with these parameters and this rate continues."""

    def is_continued(record: Record) -> bool:
        if record.parameters == parameters and record.lr in (lr, None):
            return True
        if was_built_here(record) and not steps_of(record):
            return False  # The script is building several optimizers before it trains.
        added, dropped = parameters - record.parameters, record.parameters - parameters
        if added and dropped:
            return False  # Think of two heads on one encoder.
        others = (other for other in records if other is not record)
        return all(added.isdisjoint(other.parameters) for other in others)

    def distance(record: Record) -> tuple[float, ...]:
        return (
            len(record.parameters ^ parameters),
            record.lr != lr,
            not steps_of(record),
            abs((record.lr or 0) - lr),
        )

    return min(filter(is_continued, records), key=distance, default=None)


def new_record(blobs: Collection[str], name: str, anchor: str, related: Sequence[Record]) -> Record:
    """A record whose blobs are not those of any of the related optimizers."""
    taken = {record.label for record in related}
    records = (Record(anchor, label) for label in _labels(name) if label not in taken)
    return next(record for record in records if record.blob("steps") not in blobs)


def _labels(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}#{number}" for number in itertools.count(2))
