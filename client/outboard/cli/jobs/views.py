"""Shows jobs as tables, and as JSON."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from outboard._src.curves.gathering import labelled
from outboard._src.tables import Table, as_text
from outboard.cli import common
from outboard.cli.jobs.choosing import Listed
from outboard_protocol import wire
from outboard_protocol.errors import escaped

_FIELDS = (
    "workspace", "name", "id", "function", "user", "started", "status", "stopped_early", "waiting",
    "steps", "steps_done", "arguments",
)  # fmt: skip


def listing(jobs: Sequence[Listed]) -> Iterator[str]:
    headings = ["WORKSPACE", "NAME", "ID", "FUNCTION", "USER", "STARTED", "STATUS", "STEPS"]
    rows = []
    for job in jobs:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(job.started))
        names = [job.workspace, job.name, job.id, job.function, job.user]
        rows.append([*names, started, status(job), steps(job)])
    yield from _lines(headings, rows, names=7)
    for label, job in labelled(jobs).items():
        if job.waiting:
            yield f"{label} is waiting: {escaped(job.waiting)}"


def comparison(last: Mapping[Listed, Mapping[str, float]]) -> list[str]:
    """Lay out a row for each job, given the last values of its curves."""
    jobs = labelled(last)

    arguments = {
        name: [_argument(job.arguments[name]) if name in job.arguments else "-" for job in last]
        for name in {name: None for job in last for name in job.arguments}
    }
    curves = {name: None for values in last.values() for name in values}
    columns = [
        ("JOB", list(jobs)),
        *((name, cells) for name, cells in arguments.items() if len(set(cells)) > 1),
        ("STATUS", list(map(status, last))),
    ]
    names = len(columns)
    columns.append(("STEPS", list(map(steps, last))))
    columns += [(name, [number(values.get(name)) for values in last.values()]) for name in curves]
    if any(bests := [job.best for job in last]):
        columns.append(("BEST", [number(best and best.value) for best in bests]))
        columns.append(("AT STEP", [number(best and best.step) for best in bests]))
    headings, cells = zip(*columns, strict=True)
    return _lines(headings, list(zip(*cells, strict=True)), names)


def as_json(job: Listed, **more: Any) -> Any:
    best = job.best and job.best._asdict()
    return _jsonable({name: getattr(job, name) for name in _FIELDS} | {"best": best} | more)


def status(job: Listed) -> str:
    return "waiting" if job.waiting else "stopped early" if job.stopped_early else job.status


def steps(job: Listed) -> str:
    return f"{job.steps_done:,}/{job.steps:,}"


def number(value: float | None) -> str:
    return "-" if value is None else format(value, "," if isinstance(value, int) else ".5g")


def _argument(value: Any) -> str:
    return common.spec_as_text(value) if isinstance(value, wire.TensorSpec) else repr(value)


def _lines(headings: Sequence[str], rows: Sequence[Sequence[str]], names: int) -> list[str]:
    top, *rest = ([escaped(cell) for cell in row] for row in [headings, *rows])
    return as_text([Table(top, rest, names)]).splitlines()


def _jsonable(value: Any) -> Any:
    """JSON lacks NaN and infinity, so they become "nan", "inf" and "-inf"."""
    match value:
        case wire.TensorSpec():
            return common.spec_as_json(value)
        case dict():
            return {str(key): _jsonable(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_jsonable, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
