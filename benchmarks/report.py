"""Prints each row as it arrives and writes the JSON again, so a run cut short loses nothing."""

import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.figures import Row

_LINE = "{:<46} {:<9} {:>11}  {:<16} {:>11} {:>6}  {:<15} {:<6}  {}"
_HEADINGS = (
    "What", "Precision", "Outboard", "Peer", "", "Ratio", "Target", "", "First call (peer's)",
)  # fmt: skip
_SCALES: dict[str, list[tuple[float, str]]] = {
    "s": [(1, "s"), (1e-3, "ms"), (1e-6, "us")],
    "B": [(1e9, "GB"), (1e6, "MB")],
    "B/s": [(1e9, "GB/s"), (1e6, "MB/s")],
    "steps/s": [(1, "/s")],
}


class Report:
    def __init__(self, path: Path | None, preamble: dict[str, Any]) -> None:
        self.has_failures = False
        self._path, self._preamble = path, preamble
        self._rows: list[dict[str, Any]] = []
        self._errors: set[str] = set()
        self._start = time.monotonic()
        print(_LINE.format(*_HEADINGS), flush=True)
        self._write()

    def add(self, case: str, row: Row) -> None:
        print(_LINE.format(*_cells(row)).rstrip(), flush=True)
        for error in filter(None, (row.ours.error, row.theirs.error)):
            self.has_failures = True
            if error not in self._errors:
                self._errors.add(error)
                print(error, file=sys.stderr, flush=True)
        fields = dataclasses.asdict(row) | {"target": row.target and row.target._asdict()}
        outcome = {"ratio": row.ratio, "verdict": row.verdict}
        elapsed = round(time.monotonic() - self._start, 1)
        self._rows.append({"case": case, **fields, **outcome, "elapsed": elapsed})
        self._write()

    def _write(self) -> None:
        if self._path:
            partial = self._path.with_name(f"{self._path.name}.partial")
            partial.write_text(json.dumps(self._preamble | {"rows": self._rows}, indent=1) + "\n")
            partial.replace(self._path)


def _cells(row: Row) -> list[str]:
    first_calls = _amount(row.ours.first_call, "s")
    if row.theirs.first_call:
        first_calls += f" ({_amount(row.theirs.first_call, 's')})"
    return [
        row.name,
        row.precision or "",
        _amount(row.ours.value, row.unit),
        row.peer or "",
        _amount(row.theirs.value, row.unit),
        "" if row.ratio is None else f"{row.ratio:.2f}",
        _target(row),
        row.verdict or "",
        first_calls,
    ]


def _target(row: Row) -> str:
    if row.target is None:
        return ""
    relation, bound = row.target
    return f"{relation} {bound:g}" if row.peer else f"{relation} {_amount(bound, row.unit)}"


def _amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    scales = _SCALES[unit]
    scale, label = next(((s, label) for s, label in scales if value >= s), scales[-1])
    scaled = value / scale
    return f"{scaled:.{(scaled < 100) + (scaled < 10)}f} {label}"
