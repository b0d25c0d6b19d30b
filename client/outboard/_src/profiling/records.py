"""The plain data of a profile."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Grouping = Literal["operator", "line"] | None


class Split(NamedTuple):
    """A step's seconds, by where they went."""

    wire: float
    queue: float
    host: float
    device: float

    @property
    def total(self) -> float:
        return sum(self)


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """A profile's figures for the step as a whole."""

    name: str
    device: str
    seconds: Split
    trace_seconds: float
    compile_seconds: float
    stretches: int
    sent_bytes: int
    received_bytes: int
    peak_bytes: int
    host_gather_bytes: int


class Row(NamedTuple):
    """The device's work for an operator at a source line, or for several together."""

    operator: str
    source: str
    seconds: float
    kernels: int
    fused: bool  # If it shares a kernel with another operator, `seconds` is an estimate.
    written_bytes: int
    live_bytes: int  # the most that temporaries took while one of its kernels ran


def grouped(rows: Iterable[Row], key: Callable[[Row], tuple[str, str]]) -> list[Row]:
    """Merge the rows for which `key` returns the same operator and source, the slowest first."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    merged = (
        Row(
            *names,
            seconds=sum(row.seconds for row in group),
            kernels=sum(row.kernels for row in group),
            fused=any(row.fused for row in group),
            written_bytes=sum(row.written_bytes for row in group),
            live_bytes=max(row.live_bytes for row in group),
        )
        for names, group in groups.items()
    )
    return sorted(merged, key=lambda row: -row.seconds)
