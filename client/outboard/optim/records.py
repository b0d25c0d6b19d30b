"""What a workspace keeps about each of its optimizers, and the names of their blobs.

An optimizer is known by its name and its set of parameters, and shares no blob with another. One
that has parameters in common with earlier ones starts from copies of their moments.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from outboard._src.workspace import Workspace
from outboard_protocol.optimizer_blobs import PARTS


@dataclass(eq=False)
class Record:
    """Describes one stored optimizer. It is kept as JSON in the blob "ANCHOR/LABEL.record"."""

    anchor: str  # the parameter beside which the rate and the counters lie
    label: str  # its name, with a number if another optimizer of that name shares a parameter
    parameters: list[str]  # sorted
    lr: float | None = None  # the `lr=` of its last construction, whatever was set since
    # These are the other optimizers' steps, by `key`, when this one last copied their moments.
    seen: dict[str, int] = field(default_factory=dict)
    # An optimizer of the first release had no record. This holds its steps until it got one.
    released_steps: int | None = None
    steps: int = 0  # as of reading the record; the count is stored in a blob of its own

    @property
    def key(self) -> str:
        return f"{self.anchor}/{self.label}"

    def blob(self, part: str, parameter: str | None = None) -> str:
        """Return the blob name for a part of a parameter's state, or of the optimizer's own."""
        assert part in PARTS
        return f"{parameter or self.anchor}/{self.label}.{part}"

    def markers(self) -> list[str]:
        """Return the names of the empty blobs whose presence shows that the state is whole.

        Replacing a model deletes the state beside its weights. Where all the parameters are of
        one model or of none, the record goes with that state, and no marker is needed.
        """
        models = {name.partition("/")[0] if "/" in name else None for name in self.parameters}
        return [self.blob("member", name) for name in self.parameters] if len(models) > 1 else []

    def is_behind(self, other: "Record") -> bool:
        """Return whether training has moved on to the other optimizer, whose moments are newer.

        That is so if only the other has taken steps since one copied from the other. If both have,
        they are in use side by side, and each keeps its own moments.
        """
        has_moved = other.steps != self.seen.get(other.key, 0)
        has_stood_still = other.seen.get(self.key) == self.steps or (self.seen and not self.steps)
        return bool(has_stood_still) and other is not self and has_moved

    def encode(self) -> np.ndarray:
        fields = dataclasses.asdict(self)
        del fields["steps"]
        return np.frombuffer(json.dumps(fields).encode(), np.uint8)


def stored_records(ws: Workspace, blobs: Collection[str], name: str) -> list[Record]:
    """Return the records of the optimizers of this name whose step counter still exists."""
    pattern = re.compile(rf"(.+/{re.escape(name)}(?:#\d+)?)\.record", re.DOTALL)
    return [
        Record(**json.loads(ws.fetch(blob).tobytes()), steps=int(ws.fetch(f"{match[1]}.steps")))
        for blob in blobs
        if (match := pattern.fullmatch(blob)) and f"{match[1]}.steps" in blobs
    ]


def released_record(
    ws: Workspace, blobs: Collection[str], name: str, parameters: list[str], stored: list[Record]
) -> Record | None:
    """Return a record for the optimizer of these parameters, if the first release stored one.

    That release kept no record, and the counter beside the alphabetically first parameter.
    """
    recorded = {record.anchor: record.released_steps for record in stored if record.label == name}
    suffix = f"/{name}.steps"
    anchors = (blob.removesuffix(suffix) for blob in blobs if blob.endswith(suffix))
    earlier = [a for a in anchors if a <= parameters[0] and recorded.get(a, 0) is not None]
    if not earlier:
        return None
    anchor = max(earlier)
    steps = recorded[anchor] if anchor in recorded else int(ws.fetch(anchor + suffix))
    return Record(anchor, name, parameters, released_steps=steps, steps=steps or 0)


def new_record(
    blobs: Collection[str], name: str, parameters: list[str], related: Sequence[Record]
) -> Record:
    """Return a record whose blobs are not those of any of the related optimizers."""
    taken = {record.label for record in related}
    free = (label for label in _labels(name) if label not in taken)
    records = (Record(parameters[0], label, parameters) for label in free)
    return next(record for record in records if record.blob("steps") not in blobs)


def latest(records: Sequence[Record]) -> Record:
    """Return the optimizer that training has moved on to; of several, the one with most steps."""
    return max(records, key=lambda record: (not any(map(record.is_behind, records)), record.steps))


def _labels(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}#{number}" for number in itertools.count(2))
