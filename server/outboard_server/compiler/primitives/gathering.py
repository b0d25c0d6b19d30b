"""Primitives that read or write at computed positions."""

from outboard_kernels.dtypes import FLOAT64, FLOATS, INT32, INT64, INTEGERS, computed_in
from outboard_kernels.extents import derived
from outboard_protocol.errors import IndexOutOfRangeError, InvalidArgumentError, ShapeError
from outboard_server.compiler.primitives.elementwise import guard, where
from outboard_server.compiler.primitives.promotion import require_dtype
from outboard_server.compiler.primitives.shapes import axis_of, broadcast_to, full, iota
from outboard_server.compiler.primitives.value import Value, checked_spec, emit

# A scatter adds its updates one by one, so its rounding error grows with their number. With this
# many for each position on average, or more, it adds in float64.
_MANY_UPDATES = 256


def checked_indices(indices: Value, extent: int, wrap: bool = True, noun: str = "index") -> Value:
    """Return the indices as int64 in [0, extent), or fail the run. With `wrap`, -1 is the last."""
    require_dtype(indices, INTEGERS, f"an integer {noun}")
    if extent == 0 and indices.size:
        raise IndexOutOfRangeError(f"every {noun} is out of range for an axis of size 0")
    valid = (indices >= (-extent if wrap else 0)) & (indices < extent)
    message = derived(str.format, "{} {{}} is out of range for an axis of size {}", noun, extent)
    inside = guard(indices, valid, message, IndexOutOfRangeError).astype(INT64)
    return where(inside < 0, inside + extent, inside) if wrap else inside


def gather(x: Value, indices: Value, axis: int) -> Value:
    """Return `np.take` of int64 indices that must be in range, as `checked_indices` makes them."""
    axis = axis_of(x, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    spec = checked_spec(x.dtype, (*before, indices.size, *after))
    if spec.size == 0:
        return full((*before, *indices.shape, *after), 0, x.dtype)
    picked = emit("gather", (x, indices.reshape(indices.size)), spec, axis=axis)
    return picked.reshape(*before, *indices.shape, *after)


def scatter(x: Value, indices: Value, updates: Value, axis: int, operation: str = "add") -> Value:
    """Combine updates into `x` with "add", "maximum" or "minimum", where `gather` would read.

    With "set" they replace what is there. Updates for one position must then be equal, and each of
    them gets that position's gradient.
    """
    axis = axis_of(x, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    updates = broadcast_to(updates, (*before, *indices.shape, *after))
    if updates.size == 0:
        return x
    wide = computed_in(x.dtype)
    if operation == "set":
        wide = x.dtype
    elif wide.itemsize < 4:  # A GPU's atomic operations need at least 32 bits.
        wide = INT32
    elif wide in FLOATS and operation == "add" and indices.size >= _MANY_UPDATES * x.shape[axis]:
        wide = FLOAT64
    target = x.astype(wide)
    updates = updates.astype(x.dtype).astype(wide).reshape(*before, indices.size, *after)
    operands = (target, indices.reshape(indices.size), updates)
    return emit("scatter", operands, target.spec, axis=axis, operation=operation).astype(x.dtype)


def checked_range(
    start: Value, length: int, extent: int, error: type[IndexOutOfRangeError] = IndexOutOfRangeError
) -> Value:
    """Return `length` positions from `start` on, or fail the run unless all are in [0, extent)."""
    require_dtype(start, INTEGERS, "an integer offset")
    if start.size != 1:
        raise ShapeError(f"an offset must have one element, not {start}")
    if length < 0:
        raise InvalidArgumentError(f"a length cannot be negative: {length}")
    text = "a slice of length {} at the offset {{}} is out of range for an axis of size {}"
    message = derived(str.format, text, length, extent)
    if length > extent:
        raise IndexOutOfRangeError(f"a slice of length {length} exceeds an axis of size {extent}")
    valid = (start >= 0) & (start <= extent - length)
    return guard(start, valid, message, error).astype(INT64).reshape() + iota(length)


def dynamic_slice(x: Value, start: Value, length: int, axis: int) -> Value:
    """Return `length` slices along an axis from `start` on, all of which must exist."""
    return gather(x, checked_range(start, length, x.shape[axis_of(x, axis)]), axis)


def dynamic_update_slice(x: Value, update: Value, start: Value, axis: int) -> Value:
    """Return `x` with `update` where `dynamic_slice` would read. The other axes broadcast."""
    axis = axis_of(x, axis)
    if update.ndim != x.ndim:
        raise ShapeError(f"the update {update} must have as many axes as {x}")
    return scatter(x, checked_range(start, update.shape[axis], x.shape[axis]), update, axis, "set")
