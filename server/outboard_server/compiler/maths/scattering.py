"""Writing at computed positions, with the same choice among repeated ones on every device."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from outboard_kernels.dtypes import BOOL, FLOATS, HALVES, INT64, INTEGERS, UINT64, computed_in
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.indexing import KeyPart, merge_axes, select
from outboard_server.compiler.primitives import Value

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]
Mode: TypeAlias = Literal["set", "add", "max", "min"]

_ELEMENTWISE: dict[Mode, Callable[[Value, Value], Value]] = {
    "set": lambda old, new: new,
    "add": p.add,
    "max": p.maximum,
    "min": p.minimum,
}


def scatter(x: Value, positions: Value, updates: Value, axis: int, reduction: Reduction) -> Value:
    """Combine updates into `x` where `p.gather` would read these checked positions.

    With no reduction they replace what is there, and of several at one position the last wins.
    """
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    updates = p.broadcast_to(updates.astype(x.dtype), (*before, *positions.shape, *after))
    updates = merge_axes(updates, axis, axis + positions.ndim)
    positions = positions.reshape(positions.size)
    match reduction:
        case "none":
            return _replace(x, positions, updates, axis)
        case "mul":
            return _multiply(x, positions, updates, axis)
        case "mean":
            return _average(x, positions, updates, axis)
    operation = {"add": "add", "max": "maximum", "min": "minimum"}[reduction]
    return p.scatter(x, positions, updates, axis, operation)


def occurrences(positions: Value, extent: int) -> Value:
    """Return how often each of 0, 1, ..., extent - 1 is among the checked positions."""
    return p.scatter(p.full((extent,), 0, INT64), positions, p.as_value(1), 0)


def along(vector: Value, x: Value, axis: int) -> Value:
    """Reshape a vector to broadcast along an axis of `x`."""
    return p.expand_dims(vector, range(1, x.ndim - axis))


def _replace(x: Value, positions: Value, updates: Value, axis: int) -> Value:
    """Let the last update win: number them after the slices of `x`, and take the highest."""
    extent = x.shape[axis]
    sources = p.scatter(p.iota(extent), positions, p.iota(positions.size) + extent, 0, "maximum")
    return p.gather(p.concatenate([x, updates], axis), sources, axis)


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
    p.require_dtype(x, FLOATS | INTEGERS, "numbers for a mean")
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
    if mode == "add" and values.weak and x.dtype in HALVES:  # Only the sums may be rounded.
        return assign(p.widened(x), key, values, mode).astype(x.dtype)
    values = p.full(values.shape, values, x.dtype)
    mask = key[0] if len(key) == 1 else None
    is_mask = isinstance(mask, Value) and mask.dtype == BOOL and mask.shape == x.shape[: mask.ndim]
    if isinstance(mask, Value) and is_mask and values.ndim == 0:  # This reads no count.
        chosen = p.expand_dims(mask, range(mask.ndim, x.ndim))
        return p.where(chosen, _ELEMENTWISE[mode](x, values), x)

    selection = select(x, key)
    region, positions, axis = selection.region(x), selection.positions, selection.axis
    if positions is None:
        region = _ELEMENTWISE[mode](region, _fit(values, region.shape))
    else:
        updates = _fit(values, (*region.shape[:axis], *positions.shape, *region.shape[axis + 1 :]))
        region = scatter(region, positions, updates, axis, "none" if mode == "set" else mode)
    return selection.with_region(x, region)


def _fit(values: Value, shape: tuple[int, ...]) -> Value:
    """Broadcast as NumPy's assignment does, which also drops leading axes of extent 1."""
    spare = max(0, values.ndim - len(shape))
    if p.broadcast_shapes(values.shape, shape) != (1,) * spare + shape:
        raise ShapeError(f"cannot write {values} to a selection of shape {list(shape)}")
    return p.broadcast_to(p.squeeze(values, range(spare)), shape)
