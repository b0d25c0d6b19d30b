"""A profile, as its user sees it."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from outboard._src.profiling import tables, trace_events
from outboard._src.profiling.records import Grouping, Row, Summary, grouped
from outboard._src.tables import as_html, as_text
from outboard_protocol.disk import PathLike, as_path, reported
from outboard_protocol.errors import InvalidArgumentError
from outboard_protocol.v1.profile_pb2 import StepProfile

_SHOWN_ROWS = 20


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Summary):
    """Where a warm step's time and memory go. Print it, or `save` it for Perfetto."""

    _timed: StepProfile = field(kw_only=True)

    def rows(self, by: Grouping = None) -> list[Row]:
        """Return a row for each operator at each line, or `by` one of the two, slowest first."""
        keys = {
            None: lambda row: (row.operator, row.source),
            "operator": lambda row: (row.operator, ""),
            "line": lambda row: ("", row.source),
        }
        if by not in tuple(keys):
            raise InvalidArgumentError(f"by must be 'operator', 'line' or None, not {by!r}")
        rows = (
            Row(o.name, o.source, o.seconds, o.kernels, o.fused, o.written_bytes, o.live_bytes)
            for o in self._timed.operators
        )
        return grouped(rows, keys[by])

    def table(self, by: Grouping = None, limit: int | None = _SHOWN_ROWS) -> str:
        """Return what `print` shows. The rows past `limit` are added up in a last one."""
        if limit is not None and not (isinstance(limit, int) and limit >= 0):
            raise InvalidArgumentError(f"limit must be a number of rows or None, not {limit!r}")
        return as_text(tables.sections(self, self.rows(by), by, limit))

    def as_dict(self) -> dict[str, Any]:
        """Return the attributes and rows, in the types that JSON has."""
        names = (entry.name for entry in dataclasses.fields(self))
        return {name: getattr(self, name) for name in names if not name.startswith("_")} | {
            "seconds": self.seconds._asdict(),
            "rows": [row._asdict() for row in self.rows()],
        }

    def save(self, path: PathLike) -> None:
        """Write a timeline in the JSON trace format that Perfetto and Chrome open."""
        trace = trace_events.trace(self.name, self._timed, self.seconds.wire)
        with reported("write", path):
            as_path(path).write_text(json.dumps(trace), "utf-8")

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return as_html(tables.sections(self, self.rows(), None, _SHOWN_ROWS))
