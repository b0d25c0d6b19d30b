"""Primitives that read or write at computed positions."""

from outboard_kernels.dtypes import FLOAT64, FLOATS, INT32, INT64, INTEGERS, computed_in
from outboard_kernels.extents import derived
from outboard_protocol.errors import IndexOutOfRangeError
from outboard_server.compiler.primitives.elementwise import guard, where
from outboard_server.compiler.primitives.promotion import require_dtype
from outboard_server.compiler.primitives.shapes import axis_of, broadcast_to, full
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
    """Combine updates into `x` with "add", "maximum" or "minimum", where `gather` would read."""
    axis = axis_of(x, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    updates = broadcast_to(updates, (*before, *indices.shape, *after))
    if updates.size == 0:
        return x
    wide = computed_in(x.dtype)
    if wide.itemsize < 4:  # A GPU's atomic operations need at least 32 bits.
        wide = INT32
    elif wide in FLOATS and operation == "add" and indices.size >= _MANY_UPDATES * x.shape[axis]:
        wide = FLOAT64
    target = x.astype(wide)
    updates = updates.astype(x.dtype).astype(wide).reshape(*before, indices.size, *after)
    operands = (target, indices.reshape(indices.size), updates)
    return emit("scatter", operands, target.spec, axis=axis, operation=operation).astype(x.dtype)
