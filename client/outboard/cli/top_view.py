"""An overview of a server, as the tables of `outboard top`."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from rich.console import Group
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from outboard.cli.common import printable
from outboard_protocol.v1.monitoring_pb2 import Overview

_NO_LIMIT = 2**60
_NAME_COLUMNS = {"DEVICE", "KIND", "USER", "WORKSPACE", "FUNCTION", "ID"}  # the rest are figures
_MAX_NAME_WIDTH = 40


def view(now: Overview, before: Overview | None = None, seconds: float = 0) -> Group:
    """Given the overview of some seconds before, it also shows how busy things have been since."""

    def busy(user: str | None = None, device: str | None = None) -> str:
        if before is None:
            return "-"
        return f"{max(0, _time(now, user, device) - _time(before, user, device)) / seconds:.0%}"

    devices = (
        (
            *(device.name, device.description, _of(device.memory_used, device.memory_limit)),
            *(busy(device=device.name), str(sum(device.waiting.values()))),
        )
        for device in now.devices
    )
    users = (
        (
            *(user.name, _of(user.memory_used, user.memory_quota)),
            *(_of(user.disk_used, user.disk_quota), _clock(_time(now, user.name)), busy(user.name)),
            str(sum(device.waiting.get(user.name, 0) for device in now.devices)),
        )
        for user in now.users
    )
    calls = ((*_identity(row), _clock(row.seconds)) for row in now.calls)
    jobs = (
        (
            *(*_identity(row), row.job.function or "-", row.job.id or "-"),
            *(f"{row.job.steps_done:,}/{row.job.steps:,}", _clock(row.seconds)),
        )
        for row in now.jobs
    )
    waits = [
        Text(f"job {row.number} is waiting: {printable(row.job.waiting)}")
        for row in now.jobs
        if row.job.waiting
    ]
    return Group(
        _table(("DEVICE", "KIND", "MEMORY", "BUSY", "WAITING"), devices),
        "",
        _table(("USER", "MEMORY", "DISK", "DEVICE TIME", "BUSY", "WAITING"), users),
        "",
        _table(("JOB", "USER", "WORKSPACE", "FUNCTION", "ID", "STEPS", "TIME"), jobs),
        *waits,
        "",
        _table(("CALL", "USER", "WORKSPACE", "TIME"), calls),
    )


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        is_name = heading in _NAME_COLUMNS  # on a narrow screen, these give way
        table.add_column(
            heading,
            justify="left" if is_name else "right",
            no_wrap=not is_name,
            max_width=_MAX_NAME_WIDTH,
        )
    for row in rows:  # as Text, nothing in a name is markup
        table.add_row(*(Text(printable(cell), no_wrap=True, overflow="ellipsis") for cell in row))
    return table


def _identity(row: Overview.Activity) -> tuple[str, str, str]:
    return str(row.number), row.user, row.workspace or "-"


def _time(overview: Overview, user: str | None = None, device: str | None = None) -> float:
    return sum(
        seconds
        for row in overview.devices
        for name, seconds in row.seconds.items()
        if user in (None, name) and device in (None, row.name)
    )


def _of(used: int, limit: int) -> str:
    return f"{decimal(used)} / {decimal(limit)}" if limit < _NO_LIMIT else decimal(used)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=int(seconds)))
