"""Gathers the jobs that a user wants to see side by side."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from outboard._src.curves.scalars import Point, last_values, points
from outboard._src.jobs import Job
from outboard_protocol.errors import InvalidArgumentError, escaped

_Job = TypeVar("_Job", bound=Job)


class JobCurves(NamedTuple):
    """A job with its points so far."""

    job: Job
    label: str
    points: list[Point]


def gather(given: Sequence[Job | Iterable[Job]]) -> tuple[list[JobCurves], list[str]]:
    """Return the curves of some jobs or lists of jobs, and the names of them all."""
    jobs = [job for item in given for job in (item if isinstance(item, Iterable) else [item])]
    if not jobs or not all(isinstance(job, Job) for job in jobs):
        raise InvalidArgumentError(f"expected one or more jobs, not {given!r:.80}")
    found = [JobCurves(job, label, points(job.history())) for label, job in labelled(jobs).items()]
    names = list(last_values(point for curves in found for point in curves.points))
    if not names:
        raise InvalidArgumentError(
            "there are no curves: a curve needs a scalar, such as a loss, among the results of a "
            "job's step or of its evaluation, and these jobs have kept none so far"
        )
    return found, names


def labelled(jobs: Iterable[_Job]) -> dict[str, _Job]:
    """Label each job by its name, and add its workspace and then its id where that is needed."""
    choices = {
        (job.name, f"{job.workspace}/{job.name}", f"{job.workspace}/{job.name} ({job.id})"): job
        for job in jobs
    }
    uses = Counter(escaped(label) for labels in choices for label in labels)
    return {min(map(escaped, labels), key=uses.__getitem__): job for labels, job in choices.items()}
