"""How many updates each parameter has had, which Adam's bias correction depends on.

A parameter that is added late, frozen or unused has had fewer than the optimizer has taken steps.
The counts of a cohort are one vector, so that a step computes all their corrections at once; and a
later cohort has a vector of its own, so that no blob changes its shape under a running job.

The first cohort's vector holds the steps that its parameters have missed, not those that they have
had. So it is rarely written, and stays right under a saved function that only counts steps.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from outboard import ops
from outboard.ops.arguments import TensorLike
from outboard.optim.records import Record
from outboard.tensor import Tensor
from outboard.workspace import Workspace


class Count(NamedTuple):
    """The number of the update that a parameter is about to have, from 1."""

    of_cohort: Tensor  # in float64
    position: int

    def map(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """An elementwise function of the number. The server merges the calls of a cohort."""
        return function(self.of_cohort)[self.position]


def blob(record: Record, cohort: int) -> str:
    return record.blob(f"updates{cohort}" if cohort else "missed")


def initial(cohort: int, updates: Sequence[TensorLike]) -> Tensor:
    """What a new cohort's blob holds. The first cohort is new when no step has been taken."""
    return ops.stack(updates) if cohort else -ops.stack(updates)


def of_cohort(ws: Workspace, record: Record, cohort: int) -> Tensor:
    stored = ws[blob(record, cohort)]
    return stored if cohort else ws[record.blob("steps")] - stored


def of_parameter(ws: Workspace, record: Record, parameter: str) -> Tensor:
    cohort, position = record.slots()[parameter]
    return of_cohort(ws, record, cohort)[position]


def upcoming(ws: Workspace, record: Record) -> dict[str, Count]:
    vectors = [
        of_cohort(ws, record, cohort).astype(np.float64) + 1
        for cohort in range(len(record.cohorts))
    ]
    return {name: Count(vectors[cohort], at) for name, (cohort, at) in record.slots().items()}


def advance(
    ws: Workspace, record: Record, takes_step: TensorLike, is_updated: Mapping[str, Tensor]
) -> None:
    """Count the updates of one step. A parameter that `is_updated` lacks has had none."""
    for cohort, names in enumerate(record.cohorts):
        updated = ops.stack([is_updated.get(name, False) for name in names])
        ws[blob(record, cohort)] += updated if cohort else takes_step & ~updated
