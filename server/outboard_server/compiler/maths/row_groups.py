"""Groups of a tensor's rows, given by their lengths or by an id for each row.

Lengths and ids stay on the device. Only a count that decides a shape is read.
"""

from dataclasses import dataclass
from typing import Self

from outboard_kernels.dtypes import INT64, INTEGERS, identity
from outboard_kernels.extents import derived
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.arithmetic import truncating_divide
from outboard_server.compiler.maths.scattering import along, occurrences
from outboard_server.compiler.primitives import Value

_MAX_LENGTH = 2**31 - 1  # With this limit, no sum of lengths overflows.


def checked_lengths(lengths: Value, longest: int = _MAX_LENGTH) -> Value:
    """Return a vector of lengths as int64, or fail the run if one is not in [0, longest]."""
    _require_integer_vector(lengths, "lengths")
    valid = (lengths >= 0) & (lengths <= longest)
    message = derived(str.format, "the length {{}} is not in [0, {}]", longest)
    return p.guard(lengths, valid, message).astype(INT64)


def starts_of(lengths: Value) -> Value:
    return p.cumsum(lengths, 0) - lengths


@dataclass(frozen=True)
class RowGroups:
    ids: Value  # each row's group, as int64 and in range
    lengths: Value  # each group's number of rows, as int64

    @classmethod
    def of_lengths(cls, lengths: Value, rows: int | None = None) -> Self:
        """Group consecutive rows. The lengths must add up to `rows`, if that is given."""
        lengths = checked_lengths(lengths)
        total = lengths.sum()
        if rows is None:
            rows = int(total.read())
        elif rows and not lengths.size:
            raise ShapeError(f"there are no lengths for the {rows} rows")
        else:
            message = derived(str.format, "the lengths add up to {{}}, but there are {} rows", rows)
            # The minimum changes nothing, but makes every use of the lengths depend on the guard.
            lengths = p.minimum(lengths, p.guard(total, p.equal(total, rows), message))
        # A row's id is the number of groups after the first that start at or before it.
        boundaries = p.minimum(p.slice_along(starts_of(lengths), 0, 1, None), rows)
        ids = p.cumsum(occurrences(boundaries, rows + 1), 0)
        return cls(p.slice_along(ids, 0, 0, rows), lengths)

    @classmethod
    def of_ids(cls, ids: Value, count: int | None = None) -> Self:
        """Group rows by id, into `count` groups or else as many as reach the highest id."""
        _require_integer_vector(ids, "segment ids")
        if count is None:
            count = max(int(ids.max().read()), 0) + 1 if ids.size else 0
        ids = p.checked_indices(ids, count, wrap=False, noun="segment id")
        return cls(ids, occurrences(ids, count))

    @classmethod
    def of_sorted_ids(cls, ids: Value, count: int | None = None) -> Self:
        _require_integer_vector(ids, "segment ids")
        previous = p.pad(ids, [(1, -1)]) if ids.size else ids
        message = "segment ids must ascend from 0, and {} is out of order"
        return cls.of_ids(p.guard(ids, ids >= previous, message), count)

    def offsets(self) -> Value:
        """Return each row's position within its group, if the groups are consecutive runs."""
        return p.iota(self.ids.size) - p.gather(starts_of(self.lengths), self.ids, 0)

    def sum(self, x: Value) -> Value:
        return self._reduce(x, "add")

    def mean(self, x: Value) -> Value:
        totals = self.sum(p.averaging(x))
        counts = p.maximum(along(self.lengths, x, 0), 1).astype(totals.dtype)
        return truncating_divide(totals, counts).astype(x.dtype)

    def max(self, x: Value) -> Value:
        return self._reduce(x, "maximum")

    def _reduce(self, x: Value, operation: str) -> Value:
        """Reduce each group's rows. An empty group yields 0."""
        if x.shape[:1] != self.ids.shape:
            raise ShapeError(f"{x} does not have a row for each of {self.ids.size} segment ids")
        neutral = p.full((), identity(operation, x.dtype), x.dtype)
        start = p.where(along(self.lengths, x, 0) > 0, neutral, p.zeros_like(neutral))
        start = p.broadcast_to(start, (self.lengths.size, *x.shape[1:]))
        return p.scatter(start, self.ids, x, 0, operation)


def _require_integer_vector(x: Value, what: str) -> None:
    p.require_dtype(x, INTEGERS, f"integer {what}")
    if x.ndim != 1:
        raise ShapeError(f"the {what} must be a vector, not {x}")
