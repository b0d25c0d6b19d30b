"""Writes jobs' curves as TensorBoard's event files, and as CSV."""

import contextlib
import csv
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from outboard._src.curves.extra import importing
from outboard._src.curves.gathering import JobCurves, gather
from outboard._src.jobs import Job
from outboard_protocol.disk import PathLike, as_path, replacing, reported
from outboard_protocol.errors import InvalidArgumentError, escaped

_EVENT_FILE = "events.out.tfevents.outboard"
_UNFIT_FOR_A_PATH = re.compile(r"[^\w .,=+@-]|^[. ]|[. ]$")
_MAX_FOLDER_NAME = 60  # Even in characters of four bytes, this and a checksum fit in 255 bytes.


def export_curves(
    *jobs: Job | Iterable[Job], tensorboard: PathLike | None = None, csv: PathLike | None = None
) -> None:
    """Write the jobs' curves so far to a folder for TensorBoard, to a CSV file, or to both."""
    if tensorboard is None and csv is None:
        raise InvalidArgumentError("give a folder for tensorboard, a file for csv, or both")
    found, names = gather(jobs)
    if tensorboard is not None:
        for curves in found:
            _write_events(curves, as_path(tensorboard))
    if csv is not None:
        _write_csv(found, names, as_path(csv))


def _write_events(curves: JobCurves, root: Path) -> None:
    """Write a job's one event file, whose path does not depend on what else is exported.

    A later export writes the same bytes and then more. It keeps the file, rather than replacing
    it, so a TensorBoard that has it open reads on from where it was.
    """
    with importing("tensorboardX"):
        from tensorboardX import RecordWriter
        from tensorboardX.proto.event_pb2 import Event

    job = curves.job
    parts = [*job.workspace.split("/"), job.id if job.name == job.id else f"{job.name}-{job.id}"]
    folder = root.joinpath(*map(_folder_name, parts)).absolute()  # "s3:x" would mean a bucket.
    with reported("write to", root):
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(RecordWriter(str(folder / _EVENT_FILE))) as writer:
            first = Event(wall_time=job.started, file_version="brain.Event:2")
            writer.write(first.SerializeToString())
            for step, time, values in curves.points:
                scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
                event = Event(wall_time=time or job.started, step=step, summary={"value": scalars})
                writer.write(event.SerializeToString())


def _folder_name(name: str) -> str:
    """Return a name that any file system takes. A checksum keeps altered names apart."""
    fit = _UNFIT_FOR_A_PATH.sub("_", name[:_MAX_FOLDER_NAME])
    return name if fit == name else f"{fit}-{zlib.crc32(name.encode()):08x}"


def _write_csv(found: list[JobCurves], names: list[str], path: Path) -> None:
    parameters = list({name: None for curves in found for name in curves.job.arguments})
    headings = ["workspace", "job", "step", "time", *names, *(f"arguments/{p}" for p in parameters)]
    with reported("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
    # Without a byte-order mark, Excel reads UTF-8 as a local code page.
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, headings))
        for job, label, points in found:
            start = [_cell(job.workspace), _cell(label)]
            arguments = [_cell(job.arguments.get(name)) for name in parameters]
            for step, time, values in points:
                writer.writerow([*start, step, time, *map(values.get, names), *arguments])


def _cell(value: Any) -> Any:
    """Return a number as it is, and anything else as text that no spreadsheet will evaluate."""
    if isinstance(value, int | float | None):
        return value
    text = escaped(str(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
