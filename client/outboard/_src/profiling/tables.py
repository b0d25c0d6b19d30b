"""A profile as tables."""

from collections.abc import Iterator

from outboard._src.profiling.records import Grouping, Row, Summary, grouped
from outboard._src.tables import Section, Table

_MAX_NAME_LENGTH = 48


def sections(profile: Summary, rows: list[Row], by: Grouping, limit: int | None) -> list[Section]:
    seconds = profile.seconds
    parts = [
        [part, _duration(spent), _share(spent, seconds.total)]
        for part, spent in seconds._asdict().items()
    ]
    return [
        f"{_shown(profile.name)} on {_shown(profile.device)}: "
        f"{_duration(seconds.total)} for a warm step",
        Table(["Part", "Time", "Share"], parts, names=1),
        _operators(rows, by, limit),
        *_notes(profile, rows),
    ]


def _operators(rows: list[Row], by: Grouping, limit: int | None) -> Table:
    total = sum(row.seconds for row in rows)
    if limit is not None and len(rows) > limit:
        label = f"({len(rows) - limit:,} more)"
        rows = rows[:limit] + grouped(rows[limit:], lambda _: (label, label if by else ""))
    names = {None: slice(2), "operator": slice(1), "line": slice(1, 2)}[by]
    cells = [
        [
            *map(_shown, [row.operator, row.source][names]),
            "~" * row.fused + _duration(row.seconds),
            _share(row.seconds, total),
            f"{row.kernels:,}",
            _size(row.written_bytes),
            _size(row.live_bytes),
        ]
        for row in rows
    ]
    headings = ["Operator", "Source"][names]
    return Table([*headings, "Time", "Share", "Kernels", "Written", "Live"], cells, len(headings))


def _notes(profile: Summary, rows: list[Row]) -> Iterator[str]:
    if any(row.fused for row in rows):
        yield "~ includes an estimated share of a fused kernel."
    yield (
        f"Sent {_size(profile.sent_bytes)} and received {_size(profile.received_bytes)}. "
        f"Needs {_size(profile.peak_bytes)} on the device, beside its arguments and blobs."
    )
    if profile.host_gather_bytes:
        yield (
            f"The host gathers {_size(profile.host_gather_bytes)} for the device, from data that "
            f"stays off it. The step runs as {profile.stretches:,} segments."
        )
    elif profile.stretches > 1:
        yield f"Runs as {profile.stretches:,} segments, since computed values decide its path."
    if profile.trace_seconds or profile.compile_seconds:
        yield (
            f"Once only: {_duration(profile.trace_seconds)} to trace "
            f"and {_duration(profile.compile_seconds)} to compile."
        )


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _size(nbytes: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes} B"


def _share(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.1%}"


def _shown(name: str) -> str:
    """Escape control characters, and keep a long name's end, which has the line's number."""
    text = name if name.isprintable() else repr(name)
    return text if len(text) <= _MAX_NAME_LENGTH else f"...{text[3 - _MAX_NAME_LENGTH :]}"
