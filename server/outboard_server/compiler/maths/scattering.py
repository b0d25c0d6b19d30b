"""Writing at computed positions, with the same choice among repeated ones on every device.

Each function here reaches its tensor only through reshapes, gathers and scatters. Its work then
follows the size of the updates, and a blob can take them in place.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from outboard_kernels.dtypes import BOOL, FLOATS, HALVES, INT64, INTEGERS, UINT64, computed_in
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.indexing import KeyPart, merge_axes, ravel, select
from outboard_server.compiler.maths.reductions import positions_along
from outboard_server.compiler.primitives import Value

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
Mode: TypeAlias = Literal["set", "add", "max", "min"]

_ELEMENTWISE: dict[Mode, Callable[[Value, Value], Value]] = {
    "set": lambda old, new: new,
    "add": p.add,
    "max": p.maximum,
    "min": p.minimum,
}

# Repeats among this many positions are found by comparing all pairs, which is one kernel on a GPU.
_FEW_POSITIONS = 64
# Sorting costs about as much for each position as filling this many entries of a table does.
_SORTING_COST = 64


def scatter(x: Value, positions: Value, updates: Value, axis: int, reduction: Reduction) -> Value:
    """Combine updates into `x` where `p.gather` would read these checked positions.

    With no reduction they replace what is there, and of several at one position the last wins.
    """
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    updates = p.broadcast_to(updates.astype(x.dtype), (*before, *positions.shape, *after))
    updates = merge_axes(updates, axis, axis + positions.ndim)
    positions = positions.reshape(positions.size)
    if reduction == "none":
        return _replace(x, positions, updates, axis)
    if reduction == "mean":
        p.require_dtype(x, FLOATS | INTEGERS, "numbers for a mean")
    if reduction in ("mul", "mean"):
        combine = _multiply if reduction == "mul" else _average
        return update_slices(x, positions, axis, lambda x, at: combine(x, at, updates, axis))
    operation = {"add": "add", "max": "maximum", "min": "minimum"}[reduction]
    if x.dtype.itemsize >= 4:  # `p.scatter` would convert all of a narrower tensor.
        return p.scatter(x, positions, updates, axis, operation)
    return update_slices(
        x, positions, axis, lambda x, at: p.scatter(x, at, updates, axis, operation)
    )


def update_slices(
    x: Value, positions: Value, axis: int, update: Callable[[Value, Value], Value]
) -> Value:
    """Return `update(x, positions)`, for a function that reads and changes only those slices.

    The function is applied to a small table that holds nothing else, and to positions in that.
    """
    if positions.size >= x.shape[axis]:
        return update(x, positions)
    last = last_mentions(positions, x.shape[axis])
    return _put(x, positions, update(p.gather(x, positions, axis), last), last, axis)


def last_mentions(positions: Value, extent: int) -> Value:
    """Return, for each of a vector of checked positions, the index of the last that equals it."""
    count = positions.size
    mentions = p.iota(count)
    if count <= 1:
        return mentions
    if count <= _FEW_POSITIONS:
        return p.where(p.equal(p.expand_dims(positions, 1), positions), mentions, 0).max(1)
    if extent > _SORTING_COST * count:  # Number the distinct positions, to get a smaller table.
        order = p.argsort(positions, 0)
        ascending = p.gather(positions, order, 0)
        numbers = p.cumsum(p.not_equal(ascending, p.pad(ascending, [(1, -1)])).astype(INT64), 0)
        positions, extent = p.scatter(mentions, order, numbers, 0, "set"), count + 1
    table = p.scatter(p.full((extent,), 0, INT64), positions, mentions, 0, "maximum")
    return p.gather(table, positions, 0)


def write_sequences(cache: Value, update: Value, times: Value, axis: int) -> Value:
    """Write each batch item's update along an axis, at its row of distinct and checked `times`."""
    lead = update.shape[: axis + 1]
    times = times.reshape(lead[0], *[1] * (axis - 1), lead[-1])
    grid = p.broadcast_to(times, lead)
    positions = ravel(
        [*(positions_along(grid, k) for k in range(axis)), times], cache.shape[: axis + 1]
    )
    rows = merge_axes(cache, 0, axis + 1)
    return p.reshape(p.scatter(rows, positions, update, 0, "set"), cache.shape)


def occurrences(positions: Value, extent: int) -> Value:
    """Return how often each of 0, 1, ..., extent - 1 is among the checked positions."""
    return p.scatter(p.full((extent,), 0, INT64), positions, p.as_value(1), 0)


def along(vector: Value, x: Value, axis: int) -> Value:
    """Reshape a vector to broadcast along an axis of `x`."""
    return p.expand_dims(vector, range(1, x.ndim - axis))


def _replace(x: Value, positions: Value, updates: Value, axis: int) -> Value:
    return _put(x, positions, updates, last_mentions(positions, x.shape[axis]), axis)


def _put(x: Value, positions: Value, updates: Value, last: Value, axis: int) -> Value:
    """Write each position's last update. The others become copies of it, without a gradient."""
    if positions.size > 1:
        is_last = along(p.equal(last, p.iota(positions.size)), x, axis)
        updates = p.where(is_last, updates, p.stop_gradient(p.gather(updates, last, axis)))
    return p.scatter(x, positions, updates, axis, "set")


def _multiply(x: Value, positions: Value, updates: Value, axis: int) -> Value:
    """Multiply by sorting the updates and scanning each run, so gradients are exact at zeros."""
    order = p.argsort(positions, 0)
    positions = p.gather(positions, order, 0)
    products = p.gather(updates, order, axis).astype(computed_in(x.dtype))
    one = p.constant(1, products.dtype)
    reach = 1
    while reach < positions.size:
        is_same_run = p.equal(positions, p.pad(positions, [(reach, -reach)], -1))
        earlier = p.pad(products, [(reach, -reach), *[(0, 0)] * (x.ndim - axis - 1)])
        products = products * p.where(along(is_same_run, x, axis), earlier, one)
        reach *= 2
    return (x * _replace(p.broadcast_to(one, x.shape), positions, products, axis)).astype(x.dtype)


def _average(x: Value, positions: Value, updates: Value, axis: int) -> Value:
    """Average by dividing before adding, so that no sum overflows. Integers are rounded down."""
    wide = computed_in(x.dtype) if x.dtype in FLOATS else UINT64 if x.dtype == UINT64 else INT64
    counts = along((occurrences(positions, x.shape[axis]) + 1).astype(wide), x, axis)

    def total(divide: Callable[[Value, Value], Value]) -> Value:
        shares = divide(updates, p.gather(counts, positions, 0))
        return p.scatter(divide(x, counts), positions, shares, axis)

    if x.dtype in FLOATS:
        return total(p.divide).astype(x.dtype)
    return (total(p.floor_divide) + total(p.remainder) // counts).astype(x.dtype)


def assign(x: Value, key: Sequence[KeyPart], values: Value, mode: Mode) -> Value:
    """Return `x` as it would be after NumPy's `x[key] = values`, or `np.add.at` and its like."""
    is_wide = mode == "add" and values.weak and x.dtype in HALVES  # Only the sums may be rounded.
    values = p.full(values.shape, values, computed_in(x.dtype) if is_wide else x.dtype)

    def combined(old: Value, new: Value) -> Value:
        return _ELEMENTWISE[mode](old.astype(new.dtype), new).astype(x.dtype)

    mask = key[0] if len(key) == 1 else None
    is_mask = isinstance(mask, Value) and mask.dtype == BOOL and mask.shape == x.shape[: mask.ndim]
    if isinstance(mask, Value) and is_mask and values.ndim == 0:  # This reads no count.
        return p.where(p.expand_dims(mask, range(mask.ndim, x.ndim)), combined(x, values), x)

    selection = select(x, key)
    values, front = _fit(values, selection.read_shape), range(len(selection.moved))
    rows, positions, axis = selection.located(x)

    def as_updates(selected: Value) -> Value:
        shape = (*rows.shape[:axis], positions.size, *rows.shape[axis + 1 :])
        return p.reshape(p.moveaxis(selected, front, selection.moved), shape)

    def add_widened(table: Value, at: Value) -> Value:
        return p.scatter(p.widened(table), at, as_updates(values), axis).astype(x.dtype)

    if not selection.may_repeat:
        new = values if mode == "set" else combined(selection.read(x), values)
        rows = p.scatter(rows, positions, as_updates(new), axis, "set")
    elif is_wide:
        rows = update_slices(rows, positions, axis, add_widened)
    else:
        rows = scatter(rows, positions, as_updates(values), axis, "none" if mode == "set" else mode)
    return p.reshape(rows, x.shape)


def _fit(values: Value, shape: tuple[int, ...]) -> Value:
    """Broadcast as NumPy's assignment does, which also drops leading axes of extent 1."""
    spare = max(0, values.ndim - len(shape))
    if p.broadcast_shapes(values.shape, shape) != (1,) * spare + shape:
        raise ShapeError(f"cannot write {values} to a selection of shape {list(shape)}")
    return p.broadcast_to(p.squeeze(values, range(spare)), shape)
