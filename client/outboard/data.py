"""Batches from a data set on the server: shuffled epochs, crops, flips and evaluation."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from outboard import random
from outboard._src import ops
from outboard._src.blobs import blob_of
from outboard._src.ops.arguments import (
    Ints,
    TensorLike,
    height_and_width,
    integer,
    invalid,
    positive,
    shape_of,
)
from outboard._src.state import Initial, create_or_resume
from outboard._src.tensor import Tensor, apply_many, operation, random_operation
from outboard._src.tracing import trees
from outboard._src.workspace import Workspace
from outboard_protocol import limits
from outboard_protocol.errors import quoted

__all__ = ["Epochs", "in_batches", "random_crop", "random_flip"]

Layout = Literal["NCHW", "NHWC"]


class Epochs:
    """Draws batches without replacement, in a new order for each epoch.

    Its position is in the blobs "NAME/epoch" and "NAME/taken", and the order follows from the seed
    in "NAME/seed". Without a `seed`, the first batch draws one from the workspace's random stream.
    An epoch's last batch is filled up from the next epoch or, with `drop_last`, left out.
    """

    def __init__(
        self,
        ws: Workspace,
        name: str,
        batch_size: int,
        *,
        seed: int | None = None,
        drop_last: bool = False,
    ) -> None:
        self.batch_size = positive(batch_size, "the batch size")
        self.seed = None if seed is None else integer(seed, "the seed")
        self.drop_last = bool(drop_last)
        self._ws, self._name = ws, limits.check_name(name, "blob")
        self._blobs = [f"{name}/{part}" for part in ("epoch", "taken", "seed")]
        self._data_set = set[str]()  # what the first batch came from, in words
        position = dict.fromkeys(self._blobs, Initial((), dtype=np.int64))
        create_or_resume(ws, f"Epochs {name!r}", position)

    @property
    def epoch(self) -> Tensor:
        """How many epochs have ended."""
        return self._ws[self._blobs[0]]

    def next(self, *data: TensorLike) -> Any:
        """Return the same rows of each tensor, as a tuple if there are several, and move on."""
        data_set = self._require_same_data_set(data)
        epoch, taken, seed = (self._ws[name] for name in self._blobs)
        with self._ws:
            if self.seed is None:
                seed = ops.where((epoch == 0) & (taken == 0), random.integers(2**62), seed)
            else:
                seed = ops.asarray(np.array(self.seed % 2**63, np.int64))
        settings = {"size": self.batch_size, "drop_last": self.drop_last}
        epoch, taken, *batch = apply_many(
            "outboard.NextBatch", 2 + len(data), epoch, taken, seed, *data, **settings
        )
        for name, value in zip(reversed(self._blobs), (seed, taken, epoch), strict=True):
            self._ws[name] = value
        self._data_set |= data_set
        return batch[0] if len(batch) == 1 else tuple(batch)

    def _require_same_data_set(self, data: Sequence[TensorLike]) -> set[str]:
        """Describe the data, and raise if earlier batches came from other data.

        Blobs are known by their names, so that they can be replaced. Other tensors have only
        their number of rows to tell them apart.
        """
        blobs = filter(None, map(blob_of, data))
        found = {f"{quoted(blob)} in {quoted(workspace)}" for workspace, blob in blobs}
        found = found or {f"{int(rows):,} rows" for x in data[:1] for rows in shape_of(x)[:1]}
        if found and self._data_set and found.isdisjoint(self._data_set):
            raise invalid(
                f"Epochs {quoted(self._name)} has drawn from {min(self._data_set)}, so it cannot "
                f"draw from {min(found)} too; give each data set an Epochs with a name of its own"
            )
        return found


@random_operation
def random_crop(
    images: TensorLike,
    size: Ints,
    padding: Ints = 0,
    *,
    layout: Layout = "NCHW",
    seed: int | None = None,
) -> Tensor:
    """Pad each image with zeros, and cut out a part of `size` at a place of its own.

    The size and the padding are one number, or one for the height and one for the width.
    """
    axes, shape = _image_axes(images, layout), shape_of(images)
    sizes, margins = height_and_width(size, "the size"), height_and_width(padding, "the padding")
    slack = [shape[axis] + 2 * m - n for axis, m, n in zip(axes, margins, sizes, strict=True)]
    if min(slack) < 0:
        raise invalid(f"a crop of {sizes} exceeds {layout} images {list(shape)} and their padding")
    starts = random.integers(0, ops.stack(slack) + 1, (shape[0], 2), seed=seed)
    each = ops.arange(shape[0])[:, None]
    for k, axis in enumerate(axes):
        widths = [(margins[k],) * 2 if other == axis else (0, 0) for other in range(4)]
        lines = ops.moveaxis(ops.pad(images, widths), axis, 1)
        images = ops.moveaxis(lines[each, starts[:, k : k + 1] + np.arange(sizes[k])], 1, axis)
    return images


@random_operation
def random_flip(
    images: TensorLike,
    p: TensorLike = 0.5,
    *,
    vertical: bool = False,
    layout: Layout = "NCHW",
    seed: int | None = None,
) -> Tensor:
    """Mirror each image left to right, or top to bottom, with probability `p`."""
    down, across = _image_axes(images, layout)
    is_flipped = random.bernoulli(p, (shape_of(images)[0], 1, 1, 1), seed=seed)
    return ops.where(is_flipped, ops.flip(images, down if vertical else across), images)


@operation
def in_batches(function: Callable[..., Any], *data: TensorLike, batch_size: int) -> Any:
    """Apply a function to all the rows in order, a batch at a time, and join its results.

    It takes a batch of each tensor, of which the last may be shorter. Its results are tensors with
    a row for each row of the batch, nested in any way. Only one batch is in work at a time.
    """
    tensors, size = [ops.asarray(x) for x in data], positive(batch_size, "the batch size")
    shapes = [x.shape for x in tensors]
    if not (shapes and all(shape and shape[0] == shapes[0][0] for shape in shapes)):
        raise invalid(f"in_batches needs tensors with equally many rows, not shapes {shapes}")
    count = int(shapes[0][0])
    if count <= size:
        return _by_row(function, tensors)

    def trip(_: None, start: Tensor) -> tuple[None, Any]:
        return None, _by_row(function, [ops.dynamic_slice(x, start, size) for x in tensors])

    end = count - count % size
    stacks, structure = trees.flatten(ops.scan(trip, None, ops.arange(0, end, size))[1])
    results = [stack.reshape(end, *stack.shape[2:]) for stack in stacks]
    if end < count:
        last, _ = trees.flatten(_by_row(function, [x[end:] for x in tensors]))
        results = [ops.concatenate(pair) for pair in zip(results, last, strict=True)]
    return trees.unflatten(structure, iter(results))


def _by_row(function: Callable[..., Any], batch: list[Tensor]) -> Any:
    results = function(*batch)
    for result in trees.flatten(results)[0]:
        if not isinstance(result, Tensor) or result.shape[:1] != batch[0].shape[:1]:
            raise invalid(
                "the function must return a row for each row of its batch; take a mean afterwards"
            )
    return results


def _image_axes(images: TensorLike, layout: Layout) -> tuple[int, int]:
    """Return the axes of the height and the width."""
    if layout not in ("NCHW", "NHWC"):
        raise invalid(f"the layout must be 'NCHW' or 'NHWC', not {layout!r}")
    if (rank := len(shape_of(images))) != 4:
        raise invalid(f"a batch of {layout} images has 4 axes, not {rank}")
    return layout.index("H"), layout.index("W")
