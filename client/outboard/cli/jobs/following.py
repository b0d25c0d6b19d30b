"""Shows the progress of jobs: as bars on a terminal, and otherwise as a line now and then."""

import contextlib
import math
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from outboard._src.curves.gathering import labelled
from outboard._src.curves.scalars import last_values, points
from outboard.cli.jobs import views
from outboard.cli.jobs.choosing import Listed
from outboard_protocol.errors import (
    DeadlineError,
    JobNotFoundError,
    OutOfMemoryError,
    StorageError,
    UnavailableError,
    WorkspaceNotFoundError,
    escaped,
)

if TYPE_CHECKING:
    from rich.progress import Progress

RECONNECT_SECONDS = 1.0  # After this long, the display says that the server is away.
_POLL_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 10.0


def follow(jobs: Sequence[Listed]) -> list[str]:
    """Return each job's status or "deleted" once all have ended, even if the server goes away."""
    from rich import console, progress, table  # They are slow to import.

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False, table_column=table.Column()),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[text]}", markup=False, table_column=table.Column()),
        console=console.Console(highlight=False),
        disable=not sys.stdout.isatty(),
    )
    by_label = labelled(jobs)
    bars = unfinished = [_Bar(display, label, job) for label, job in by_label.items()]
    with display:
        while unfinished := [bar for bar in unfinished if bar.update()]:
            time.sleep(_POLL_SECONDS)
    for label, job in by_label.items():
        if error := job.error:
            click.echo(f"{label}: {error}", err=True)
    return [bar.status for bar in bars]


class _Bar:
    def __init__(self, display: "Progress", label: str, job: Listed) -> None:
        self._display, self._job = display, job
        self.status: str = job.status
        display.add_task(label, total=job.steps, completed=job.steps_done, text="")
        self._task = display.tasks[-1]
        self._values: dict[str, float] = {}
        self._since = 0
        self._printed_state, self._printed_at = "", -math.inf

    def update(self) -> bool:
        """Ask the server and show its answer. Return whether there is more to follow."""
        job = self._job
        try:
            self._ask()
        except (DeadlineError, UnavailableError):
            self._show("waiting for the server")
            return True
        except (JobNotFoundError, WorkspaceNotFoundError):
            self.status = "deleted" if job.status == "running" else job.status
            self._show(self.status)
            return False
        self.status = job.status
        self._show(f"waiting: {job.waiting}" if job.waiting else views.status(job))
        return job.status == "running"

    def _ask(self) -> None:
        self._job.refresh()
        self._display.update(self._task.id, completed=self._job.steps_done)
        # A restart may undo steps. The last entry comes again, as its evaluation may be new.
        since = max(min(self._since, self._job.steps_done) - 1, 0)
        # What keeps a job waiting may also keep its workspace, and so its history, from loading.
        with contextlib.suppress(OutOfMemoryError, StorageError):
            if history := self._job.history(since):
                self._since = history[-1].step
                self._values |= last_values(points(history))

    def _show(self, state: str) -> None:
        task, pace = self._task, state
        if state == "running" and task.speed:
            minutes, seconds = divmod(task.time_remaining or 0, 60)
            rate = f"{task.speed:,.0f}" if task.speed >= 100 else f"{task.speed:.3g}"
            pace = f"{rate} steps/s  {minutes // 60:,.0f}:{minutes % 60:02.0f}:{seconds:02.0f} left"
        values = (f"{name}={views.number(value)}" for name, value in self._values.items())
        text = escaped("  ".join([views.steps(self._job), pace, *values]))
        self._display.update(task.id, text=text)

        now = time.monotonic()
        is_due = state != self._printed_state or now >= self._printed_at + _SECONDS_BETWEEN_LINES
        if self._display.disable and is_due:
            click.echo(f"{task.description}: {text}")
            self._printed_state, self._printed_at = state, now
