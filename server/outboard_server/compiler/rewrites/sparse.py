"""Rules that keep a gather's gradient, such as an embedding's, as the few rows that it has.

That gradient is a scatter into zeros, and a slice's, which is padded with zeros, counts as one. A
*sparse* value is an elementwise function of such scatters and of scalars, so it has one
*background* value wherever they have no row. Its reductions, a gather from it, and a stored tensor
that it is added to, then need only those rows.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from outboard_kernels.cpu.elementwise import PRIMITIVES as ELEMENTWISE
from outboard_kernels.dtypes import FLOATS
from outboard_kernels.program import Shape, Spec
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.scattering import last_mentions
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.rewrites.registry import produced_by, rule

# These limit the search, which starts from every sum of a program.
_MAX_VALUES, _MAX_DEPTH = 1024, 12
_KEEPING_ORDER = p.ALIASES | {"reshape"}


@rule("add", "subtract", "where", "cast")
def update_only_rows(value: Value) -> Value | None:
    """`w - lr * gradient` changes only the gradient's rows, so it becomes a scatter into `w`."""
    base, values = _changed(value, _MAX_DEPTH, set()) or (None, ())
    if base is None or base.spec != value.spec or not (rows := _Rows.of(values)):
        return None
    table = p.reshape(base, rows.table)

    def leaf(x: Value) -> Value:
        if x is base:
            return p.gather(table, rows.positions, rows.axis)
        return p.gather(rows.sums(x), rows.last, rows.axis)

    updated = _evaluated(values, leaf)
    return p.reshape(p.scatter(table, rows.positions, updated, rows.axis, "set"), value.shape)


@rule("reduce")
def reduce_only_rows(value: Value) -> Value | None:
    """A sparse value's total or extreme, as for a norm, comes from its rows and its background."""
    (x,), operation = value.operands, value.params["operation"]
    values = _sparse(x) if value.size == 1 else None
    if not values or not (rows := _Rows.of(values)):
        return None
    some = _evaluated(values, rows.sums)
    background = _evaluated(values, lambda scatter: p.constant(0, scatter.dtype))
    if operation == "add":
        result = p.accumulating(some).sum() + p.accumulating(background) * (x.size - some.size)
    elif operation == "maximum":
        result = p.maximum(some.max(), background)
    else:
        result = p.minimum(some.min(), background)
    return p.reshape(result.astype(value.dtype), value.shape)


@rule("gather")
def gather_only_rows(value: Value) -> Value | None:
    """A sparse value's rows, as for the gradient of a write, come from those of its scatters."""
    (x, wanted), axis = value.operands, value.params["axis"]
    values = _sparse(x)
    rows = _Rows.of(values, wanted) if values else None
    if not values or not rows or (rows.table, rows.axis) != (x.shape, axis):
        return None
    last = p.slice_along(rows.last, 0, 0, wanted.size)
    return _evaluated(values, lambda scatter: p.gather(rows.sums(scatter), last, axis))


class Scatter(NamedTuple):
    """Updates that are added to a tensor of the shape `table`, where `p.gather` would read."""

    table: Shape
    axis: int
    positions: Value
    updates: Value

    @classmethod
    def of(cls, value: Value) -> "Scatter":
        """Describe the updates of a scatter that adds, or of padding with zeros."""
        if value.primitive == "scatter":
            return cls(value.shape, value.params["axis"], *value.operands[1:])
        x, starts, steps = value.operands[0], value.params["starts"], value.params["steps"]
        axis = next((k for k in range(x.ndim) if x.shape[k] != value.shape[k]), 0)
        positions = p.iota(x.shape[axis]) * steps[axis] + starts[axis]

        def but_for_axis(numbers: Shape, number: int) -> Shape:
            return (*numbers[:axis], number, *numbers[axis + 1 :])

        shape = but_for_axis(value.shape, positions.size)
        updates = p.embed(x, but_for_axis(starts, 0), but_for_axis(steps, 1), shape)
        return cls(value.shape, axis, positions, updates)

    def added_to(self, x: Value) -> Value:
        table = p.reshape(x, self.table)
        return p.reshape(p.scatter(table, self.positions, self.updates, self.axis), x.shape)


class _Rows:
    """The positions of several scatters into one shape, one after another."""

    def __init__(self, scatters: dict[Value, Scatter], indices: list[Value]) -> None:
        self._scatters = scatters
        self.table, self.axis, *_ = next(iter(scatters.values()))
        self.positions = p.concatenate(indices, 0)
        self.last = last_mentions(self.positions, self.table[self.axis])
        own = p.split(self.last, [each.size for each in indices], 0)[-len(scatters) :]
        self._last_of = dict(zip(scatters, own, strict=True))

    @classmethod
    def of(cls, values: Collection[Value], *others: Value) -> "_Rows | None":
        """Return other positions and those of the values' scatters, if they are alike and few."""
        found = sorted(filter(is_scatter_into_zeros, values), key=lambda value: value.serial)
        if not found:
            return None
        scatters = {value: Scatter.of(value) for value in found}
        table, axis, *_ = scatters[found[0]]
        indices = [*others, *(x.positions for x in scatters.values())]
        are_alike = all((x.table, x.axis) == (table, axis) for x in scatters.values())
        are_few = 2 * sum(each.size for each in indices) <= table[axis]
        return cls(scatters, indices) if are_alike and are_few else None

    def sums(self, scatter: Value) -> Value:
        """Return a scatter's row at the last mention of each position, and zeros at the others."""
        shape = (*self.table[: self.axis], self.positions.size, *self.table[self.axis + 1 :])
        zeros = p.full(shape, 0, scatter.dtype)
        return p.scatter(zeros, self._last_of[scatter], self._scatters[scatter].updates, self.axis)


def _changed(value: Value, depth: int, failed: set[Value]) -> tuple[Value, set[Value]] | None:
    """Return the stored tensor that a value equals but for some rows, and all that lies between."""
    if not value.is_pending:
        return (value, {value}) if value.place and value.size > 1 else None
    if depth == 0 or value in failed or value.dtype not in FLOATS:
        return None
    match value.primitive, value.operands:
        case primitive, (x,) if primitive in _KEEPING_ORDER or primitive == "cast":
            found = _changed(x, depth - 1, failed)
            if found and np.can_cast(found[0].dtype, value.dtype):
                return found[0], {value, *found[1]}
        case "add" | "subtract", (a, b) if a.size == b.size == value.size:
            for x, term in [(a, b), (b, a)] if value.primitive == "add" else [(a, b)]:
                found = _changed(x, depth - 1, failed)
                if found and (values := _sparse(term)) and _has_background_of_zero(values):
                    return found[0], {value, *found[1], *values}
        case "where", (condition, a, b) if _is_scalar(condition):
            first = _changed(a, depth - 1, failed)
            if first and (second := _changed(b, depth - 1, failed)) and first[0] is second[0]:
                return first[0], {value, *first[1], *second[1]}
    failed.add(value)
    return None


def _sparse(root: Value) -> set[Value] | None:
    """Return a sparse value and those that lie between it and its scatters, or else None."""
    values, pending = set(), [root]
    while pending:
        if (value := pending.pop()) in values or _is_scalar(value):
            continue
        values.add(value)
        if not value.is_pending or value.size != root.size or len(values) > _MAX_VALUES:
            return None
        if value.primitive in ELEMENTWISE or value.primitive in _KEEPING_ORDER:
            pending += value.operands
        elif not is_scatter_into_zeros(value):
            return None
    return values


def _has_background_of_zero(values: Collection[Value]) -> bool:
    """Fold the background. A factor that only the run knows, as a rate, is taken to be finite."""

    def apply(model: Value, operands: list[Value]) -> Value:
        factors = {"multiply": operands, "divide": operands[:1]}.get(model.primitive, ())
        if any(map(_is_zero, factors)) and any(operand.known is None for operand in operands):
            return p.constant(0, model.dtype)
        return _like(model, operands)

    return _is_zero(_evaluated(values, lambda scatter: p.constant(0, scatter.dtype), apply))


def _like(model: Value, operands: list[Value]) -> Value:
    spec = Spec(model.dtype, p.common_shape(*operands))
    return p.emit(model.primitive, tuple(operands), spec, **model.params)


def _evaluated(
    values: Collection[Value],
    leaf: Callable[[Value], Value],
    apply: Callable[[Value, list[Value]], Value] = _like,
) -> Value:
    """Compute the last of the values again, from stand-ins for the scatters and what is stored."""
    done: dict[Value, Value] = {}
    for value in sorted(values, key=lambda value: value.serial):
        if not value.is_pending or value.primitive in ("scatter", "pad"):
            done[value] = leaf(value)
        elif value.primitive in _KEEPING_ORDER:
            done[value] = done[value.operands[0]]
        else:
            operands = [done[x] if x in done else _unbroadcast(x).reshape() for x in value.operands]
            done[value] = apply(value, operands)
    return done[value]


def is_scatter_into_zeros(value: Value) -> bool:
    if value.is_pending and value.primitive == "pad":
        x, fill = value.operands
        return x.dtype in FLOATS and x.size > 0 and _is_zero(fill)
    if not value.is_pending or value.primitive != "scatter" or value.params["operation"] != "add":
        return False
    cast = produced_by(value.operands[0], "cast")
    return _is_zero(_unbroadcast((value if cast is None else cast).operands[0]))


def _unbroadcast(x: Value) -> Value:
    while (broadcast := produced_by(x, "broadcast")) is not None:
        (x,) = broadcast.operands
    return x


def _is_scalar(x: Value) -> bool:
    return _unbroadcast(x).size == 1


def _is_zero(x: Value) -> bool:
    return x.known is not None and not x.known.any()
