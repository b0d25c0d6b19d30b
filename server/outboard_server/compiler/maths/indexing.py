"""NumPy's and ONNX's ways to index a tensor, built on slices and one gather."""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Literal, NamedTuple, TypeAlias

from outboard_kernels.dtypes import BOOL, INT64, INTEGERS
from outboard_protocol.errors import IndexOutOfRangeError, InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.reductions import positions_along
from outboard_server.compiler.primitives import Value

KeyPart: TypeAlias = Value | int | slice | EllipsisType | None


def true_positions(mask: Value) -> Value:
    """Return where the flattened mask is true. The count decides a shape, which ends a segment."""
    flags = mask.astype(BOOL).astype(INT64).reshape(mask.size)
    count = int(flags.sum().read())
    if count == 0:
        return p.full((0,), 0, INT64)
    slots = p.maximum(p.cumsum(flags, 0) - 1, 0)  # A false element adds 0 to its neighbour's slot.
    return p.scatter(p.full((count,), 0, INT64), slots, p.iota(mask.size) * flags, 0)


def unravel(flat: Value, shape: Sequence[int]) -> list[Value]:
    if len(shape) == 1:
        return [flat]
    return [flat // math.prod(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape)]


def ravel(coordinates: Sequence[Value], shape: Sequence[int]) -> Value:
    """Return row-major positions for coordinates that are in range."""
    p.common_shape(*coordinates)
    flat = coordinates[0]
    for coordinate, extent in zip(coordinates[1:], shape[1:], strict=True):
        flat = flat * extent + coordinate
    return flat


def merge_axes(x: Value, start: int, stop: int) -> Value:
    """Merge the axes from `start` up to `stop` into one. If there are none, insert an axis."""
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


def take(x: Value, indices: Value, axis: int, wrap: bool = True) -> Value:
    """Compute `np.take`. One constant index becomes a slice, which is cheaper and fuses."""
    axis = p.axis_of(x, axis)
    extent = x.shape[axis]
    if indices.size == 1 and indices.known is not None and indices.dtype in INTEGERS:
        position = indices.known.item()
        if (-extent if wrap else 0) <= position < extent:
            part = p.slice_along(x, axis, position, position + 1 or None)
            return part.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return p.gather(x, p.checked_indices(indices, extent, wrap), axis)


def positions_of_tuples(
    x: Value, tuples: Value, batch_axes: int = 0, wrap: bool = True
) -> tuple[Value, Value]:
    """Return `x` with the axes that `tuples` indexes merged, and checked positions on that axis.

    The first `batch_axes` axes of both are not indexed, but paired.
    """
    if not 0 <= batch_axes < tuples.ndim or batch_axes + tuples.shape[-1] > x.ndim:
        raise ShapeError(f"cannot index {x} with the tuples {tuples} and {batch_axes} batch axes")
    if x.shape[:batch_axes] != tuples.shape[:batch_axes]:
        raise ShapeError(f"the first {batch_axes} axes of {x} and {tuples} must be equal")
    *shape, length = tuples.shape
    extents = x.shape[: batch_axes + length]
    first = p.full(shape, 0, INT64)
    coordinates = [positions_along(first, axis) for axis in range(batch_axes)]
    for column, extent in zip(p.split(tuples, [1] * length, -1), extents[batch_axes:], strict=True):
        coordinates.append(p.checked_indices(p.reshape(column, shape), extent, wrap))
    positions = ravel(coordinates, extents) if coordinates else first
    return merge_axes(x, 0, len(extents)), p.broadcast_to(positions, shape)


def positions_of_elements(x: Value, indices: Value, axis: int) -> Value:
    """Return the position in flattened `x` of each of the checked `indices` along `axis`."""
    axis = p.axis_of(x, axis)
    others = [other for other in range(x.ndim) if other != axis]
    if indices.ndim != x.ndim or any(indices.shape[other] > x.shape[other] for other in others):
        raise ShapeError(f"cannot index {x} along axis {axis} with {indices}")
    coordinates = [indices if k == axis else positions_along(indices, k) for k in range(x.ndim)]
    return ravel(coordinates, x.shape)


def take_along_axis(x: Value, indices: Value, axis: int) -> Value:
    """Compute `np.take_along_axis`, for indices that are known to be in range."""
    return p.gather(x.reshape(x.size), positions_of_elements(x, indices, axis), 0)


class Selection(NamedTuple):
    """What a NumPy index selects: a region, and perhaps positions along one axis of it."""

    slices: list[slice]
    shape: list[int]  # the shape after slicing, new axes and integer indices
    picked: list[int]  # the axes of that shape that tensors index
    axis: int  # the region's axis into which those are merged
    positions: Value | None

    def region(self, x: Value) -> Value:
        sliced = p.reshape(p.sliced(x, self.slices), self.shape)
        if not self.picked:
            return sliced
        stop = self.axis + len(self.picked)
        return merge_axes(p.moveaxis(sliced, self.picked, range(self.axis, stop)), self.axis, stop)

    def with_region(self, x: Value, region: Value) -> Value:
        """Return `x` with the selected region replaced by `region`."""
        if self.picked:
            extents = [self.shape[axis] for axis in self.picked]
            apart = [*region.shape[: self.axis], *extents, *region.shape[self.axis + 1 :]]
            moved = range(self.axis, self.axis + len(self.picked))
            region = p.moveaxis(p.reshape(region, apart), moved, self.picked)
        return with_slices(x, self.slices, region)


def with_slices(x: Value, slices: Sequence[slice], contents: Value) -> Value:
    """Return `x` with `x[slices]` replaced by the elements of `contents`."""
    if contents.size == 0:
        return x
    starts, steps, counts = p.grid_of(x.shape, slices)
    contents = p.reshape(contents, counts)
    placed = p.embed(contents, starts, steps, x.shape)
    if contents.size == x.size:
        return placed
    return p.where(p.embed(p.full(contents.shape, True, BOOL), starts, steps, x.shape), placed, x)


def index(x: Value, key: Sequence[KeyPart]) -> Value:
    """Return `x[key]`, exactly as NumPy defines it."""
    selection = select(x, key)
    region = selection.region(x)
    if selection.positions is None:
        return region
    return p.gather(region, selection.positions, selection.axis)


def select(x: Value, key: Sequence[KeyPart]) -> Selection:
    has_tensors = any(isinstance(part, Value) for part in key)
    slices: list[slice] = []
    shape: list[int] = []  # after slicing, before gathering
    pickers: dict[int, Value] = {}  # by axis of that shape
    places: list[int] = []  # where the key has the parts that pick
    spare_axes = _spare_axes(x, key)
    for place, part in enumerate(key if any(part is ... for part in key) else [*key, ...]):
        extents = x.shape[len(slices) :]
        if part is None:
            shape.append(1)
        elif part is ...:
            slices += [slice(None)] * spare_axes
            shape += extents[:spare_axes]
        elif isinstance(part, slice):
            if part.step == 0:
                raise InvalidArgumentError("a slice's step cannot be 0")
            slices.append(part)
            shape += p.grid_of(extents[:1], [part])[2]
        elif not isinstance(part, Value):
            if not -extents[0] <= part < extents[0]:
                raise IndexOutOfRangeError(
                    f"index {part} is out of range for axis {len(slices)} of {x}"
                )
            slices.append(slice(part, part + 1 or None))
            places += [place] * has_tensors  # Beside a tensor, an int counts as a tensor.
        else:
            taken = extents[: _axes_taken(part)]
            pickers[len(shape)] = _picker(part, taken, x)
            slices += [slice(None)] * len(taken)
            shape.append(math.prod(taken))
            places.append(place)

    if not pickers:
        return Selection(slices, shape, [], 0, None)
    are_adjacent = places[-1] - places[0] < len(places)
    positions = ravel(list(pickers.values()), [shape[axis] for axis in pickers])
    return Selection(slices, shape, list(pickers), min(pickers) if are_adjacent else 0, positions)


def _axes_taken(part: KeyPart) -> int:
    if isinstance(part, Value) and part.dtype == BOOL:
        return part.ndim
    return 0 if part is None or part is ... else 1


def _spare_axes(x: Value, key: Sequence[KeyPart]) -> int:
    if sum(part is ... for part in key) > 1:
        raise InvalidArgumentError("an index can have only one ellipsis")
    taken = sum(map(_axes_taken, key))
    if taken > x.ndim:
        raise ShapeError(f"{taken} indices are too many for {x}")
    return x.ndim - taken


def _picker(part: Value, extents: tuple[int, ...], x: Value) -> Value:
    """Return checked, flat positions in the axes that an index tensor or a mask covers."""
    if part.dtype != BOOL:
        return p.checked_indices(part, extents[0])
    if part.shape != extents:
        raise ShapeError(f"the mask {part} does not match the axes {list(extents)} of {x}")
    return true_positions(part)


def pad_with_copies(
    x: Value, widths: Sequence[tuple[int, int]], mode: Literal["edge", "reflect", "wrap"]
) -> Value:
    """Pad as `np.pad` does in the modes that repeat elements. A negative width crops first."""
    x = p.pad(x, [(min(0, before), min(0, after)) for before, after in widths])
    for axis, (before, after) in enumerate(widths, x.ndim - len(widths)):
        before, after, extent = max(0, before), max(0, after), x.shape[axis]
        if before == after == 0:
            continue
        if extent == 0:
            raise ShapeError(f"cannot pad the empty axis {axis} of {x} with its own elements")
        position = p.iota(before + extent + after) - before
        if mode == "wrap":
            source = position % extent
        elif mode == "reflect" and extent > 1:
            source = extent - 1 - abs(position % (2 * extent - 2) - (extent - 1))
        else:
            source = p.minimum(p.maximum(position, 0), extent - 1)
        x = p.gather(x, source, axis)
    return x
