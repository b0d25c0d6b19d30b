"""NumPy's and ONNX's ways to index a tensor, built on slices or one gather."""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Literal, NamedTuple, TypeAlias

from outboard_kernels.dtypes import BOOL, INT64, INTEGERS
from outboard_protocol.errors import IndexOutOfRangeError, InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.reductions import positions_along
from outboard_server.compiler.primitives import Value


class Window(NamedTuple):
    """The slice `start : start + length : step` at a run-time offset, within its axis."""

    start: Value
    length: int
    step: int

    def as_slice(self) -> slice:
        """Read the offset, which ends a segment, for a slice that is clamped as any other is."""
        (start,) = self.start.read_numbers()
        return slice(start, start + self.length, self.step)


class Overhang(IndexOutOfRangeError):
    """A window that is read does not lie within its axis, so the run must be made with slices."""

    reason = "OVERHANG"  # No client ever gets it.


KeyPart: TypeAlias = Value | int | slice | Window | EllipsisType | None

# Computing an element's position, and reading it there, costs about as much as copying this many.
_COPIES_PER_POSITION = 8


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
    """What a NumPy index selects from a tensor, in which the axes under one mask count as one."""

    extents: list[int]  # of that tensor
    parts: list[slice | Value]  # for each of its axes, a slice or a vector of checked coordinates
    picked: list[int]  # the axes that tensors index, whose coordinates go together
    shape: list[int]  # of the result, with the tensors' axes where the first of them stands
    moved: range  # those axes, if NumPy moves them to the front

    @property
    def may_repeat(self) -> bool:
        return any(isinstance(part := self.parts[k], Value) and part.size > 1 for k in self.picked)

    @property
    def read_shape(self) -> tuple[int, ...]:
        """The shape of what `read` returns."""
        start, stop = self.moved.start, self.moved.stop
        return (*self.shape[start:stop], *self.shape[:start], *self.shape[stop:])

    def read(self, x: Value) -> Value:
        selected = p.reshape(self._elements(x), self.shape)
        return p.moveaxis(selected, self.moved, range(len(self.moved)))

    def _elements(self, x: Value) -> Value:
        """Slice before the gather or after it, unless positions for all elements cost less."""
        x = p.reshape(x, self.extents)
        slices = [part if isinstance(part, slice) else slice(None) for part in self.parts]
        if all(isinstance(part, slice) for part in self.parts):
            return p.sliced(x, slices)
        unsliced = [part if isinstance(part, Value) else slice(None) for part in self.parts]
        view, rest = p.sliced(x, slices), self._replace(parts=unsliced)
        axes = [axis for axis in range(x.ndim) if axis not in self.picked[1:]]
        rows = [part.size if isinstance(part := unsliced[k], Value) else x.shape[k] for k in axes]
        exact = self.located(x)
        budget = _COPIES_PER_POSITION * exact[1].size
        if math.prod(rows) <= budget:
            gathered = p.reshape(p.gather(*rest.located(x)), rows)
            return p.sliced(gathered, [slices[axis] for axis in axes])
        if view.size <= budget:  # A gather may have to copy the view.
            return p.gather(*rest._replace(extents=list(view.shape)).located(view))
        return p.gather(*exact)

    def located(self, x: Value) -> tuple[Value, Value, int]:
        """Return the operands of a gather that reads the selected elements, in `shape`'s order.

        Its tensor is only a reshape of `x`, so a scatter there can write to `x` in place.
        """
        is_whole = [_is_whole(*each) for each in zip(self.parts, self.extents, strict=True)]
        partial = [axis for axis, whole in enumerate(is_whole) if not whole]
        axes = range(partial[0], partial[-1] + 1) if partial else range(0)
        # The positions form a grid, in which the axes that tensors index share one dimension.
        grid = [axis for axis in axes if axis not in self.picked[1:]]
        coordinates = []
        for axis in axes:
            line = _coordinates(self.parts[axis], self.extents[axis])
            place = grid.index(self.picked[0] if axis in self.picked else axis)
            coordinates.append(p.expand_dims(line, range(1, len(grid) - place)))
        merged = self.extents[axes.start : axes.stop]
        positions = ravel(coordinates, merged) if axes else p.constant(0, INT64)
        rows = merge_axes(p.reshape(x, self.extents), axes.start, axes.stop)
        return rows, positions.reshape(positions.size), axes.start


def _is_whole(part: slice | Value, extent: int) -> bool:
    return isinstance(part, slice) and p.grid_of((extent,), [part]) == ((0,), (1,), (extent,))


def _coordinates(part: slice | Value, extent: int) -> Value:
    if isinstance(part, Value):
        return part
    (start,), (step,), (count,) = p.grid_of((extent,), [part])
    return p.iota(count) * step + start


def index(x: Value, key: Sequence[KeyPart], clamps: bool) -> Value:
    """Return `x[key]`, as NumPy defines it. Without `clamps`, the run may raise `Overhang`."""
    key = [part.as_slice() if clamps and isinstance(part, Window) else part for part in key]
    return select(x, key, is_read=True).read(x)


def select(x: Value, key: Sequence[KeyPart], is_read: bool = False) -> Selection:
    has_tensors = any(isinstance(part, Value) for part in key)
    left = list(x.shape)  # the axes that the key has yet to reach
    extents: list[int] = []
    parts: list[slice | Value] = []
    shape: list[int] = []  # without the tensors' axes
    pickers: dict[int, Value] = {}  # by their place among the parts
    places: list[int] = []  # where the key has the parts that pick
    first = 0  # where the first tensor stands in the shape
    spare_axes = _spare_axes(x, key)
    for place, part in enumerate(key if any(part is ... for part in key) else [*key, ...]):
        count = spare_axes if part is ... else _axes_taken(part)
        taken, left = left[:count], left[count:]
        if is_read and isinstance(part, Window) and part.length > taken[0]:
            part = part.as_slice()
        if part is None:
            shape.append(1)
        elif part is ...:
            parts += [slice(None)] * count
            shape += taken
        elif isinstance(part, Value):
            first = first if pickers else len(shape)
            pickers[len(parts)] = _picker(part, tuple(taken), x)
            parts.append(part)
            places.append(place)
            taken = [math.prod(taken)]
        elif isinstance(part, Window):
            error = Overhang if is_read else IndexOutOfRangeError
            span = p.checked_range(part.start, part.length, taken[0], error)
            parts.append(coordinates := p.slice_along(span, 0, None, None, part.step))
            shape.append(coordinates.size)
        elif isinstance(part, slice):
            if part.step == 0:
                raise InvalidArgumentError("a slice's step cannot be 0")
            parts.append(part)
            shape += p.grid_of(tuple(taken), [part])[2]
        else:
            if not -taken[0] <= part < taken[0]:
                axis = x.ndim - len(left) - 1
                raise IndexOutOfRangeError(f"index {part} is out of range for axis {axis} of {x}")
            parts.append(slice(part, part + 1 or None))
            places += [place] * has_tensors  # Beside a tensor, an int counts as a tensor.
        extents += taken

    if not pickers:
        return Selection(extents, parts, [], shape, range(0))
    common = p.common_shape(*pickers.values())
    for axis, picker in pickers.items():
        parts[axis] = p.broadcast_to(picker, common).reshape(math.prod(common))
    shape[first:first] = common
    are_adjacent = places[-1] - places[0] < len(places)
    moved = range(0) if are_adjacent else range(first, first + len(common))
    return Selection(extents, parts, list(pickers), shape, moved)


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
