"""Updates to some rows of a table, as if applied one after another where an index repeats."""

import math

from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.scattering import (
    last_mentions,
    occurrences,
    scatter,
    update_slices,
)
from outboard_server.compiler.primitives import Value


class RowUpdates:
    """Sorts the updates by row, so that a scan can follow each row's history.

    Values "for each update" are matrices with one row for each index, in that sorted order.
    """

    def __init__(self, table: Value, indices: Value) -> None:
        if table.ndim == 0:
            raise ShapeError(f"{table} has no rows to update")
        self._height, self._width = table.shape[0], math.prod(table.shape[1:])
        self._count = indices.size
        self._table, self._indices = table, indices
        rows = p.checked_indices(indices, self._height, wrap=False).reshape(self._count)
        self._order = p.argsort(rows, 0)
        self._rows = p.gather(rows, self._order, 0)

    def sort(self, updates: Value) -> Value:
        lead = updates.shape[: self._indices.ndim]
        if lead != self._indices.shape or updates.size != self._count * self._width:
            raise ShapeError(
                f"{updates} does not have a row of {self._table} for each of {self._indices}"
            )
        return p.gather(updates.reshape(self._count, self._width), self._order, 0)

    def unsort(self, values: Value, like: Value) -> Value:
        restored = p.gather(values, p.argsort(self._order, 0), 0)
        return p.reshape(restored, like.shape).astype(like.dtype)

    def read_most_repeats(self) -> int:
        counts = occurrences(last_mentions(self._rows, self._height), self._count)
        return max(0, int(counts.max().read()))

    def initial(self, table: Value) -> Value:
        """Return for each update its row as the table has it."""
        return p.widened(p.gather(self._matrix(table), self._rows, 0))

    def running(self, table: Value, terms: Value, decay: float = 1.0) -> Value:
        """Return for each update its row just after `row = decay * row + term`."""
        totals = terms + p.where(self._follows(1), 0, decay * self.initial(table))
        distance = 1
        while distance < self._count:
            totals += p.where(self._follows(distance), decay * _delayed(totals, distance), 0)
            distance, decay = 2 * distance, decay * decay
        return totals

    def before(self, table: Value, after: Value) -> Value:
        """Return for each update its row just before it, given each row just after."""
        return p.where(self._follows(1), _delayed(after, 1), self.initial(table))

    def added(self, table: Value, terms: Value) -> Value:
        def add(matrix: Value, rows: Value) -> Value:
            return p.scatter(p.widened(matrix), rows, terms, 0).astype(table.dtype)

        return p.reshape(update_slices(self._matrix(table), self._rows, 0, add), table.shape)

    def stored(self, table: Value, after: Value) -> Value:
        """Return the table with each row as its last update left it."""
        return p.reshape(scatter(self._matrix(table), self._rows, after, 0, "none"), table.shape)

    def _matrix(self, table: Value) -> Value:
        return table.reshape(self._height, self._width)

    def _follows(self, distance: int) -> Value:
        """Return for each update whether the one `distance` earlier has the same row."""
        rows = p.expand_dims(self._rows, 1)
        return p.equal(rows, _delayed(rows, distance, fill=-1))


def _delayed(matrix: Value, distance: int, fill: int = 0) -> Value:
    distance = min(distance, matrix.shape[0])
    return p.pad(matrix, [(distance, -distance), (0, 0)], fill)
