"""`outboard.data` for PyTorch: shuffled epochs, crops and flips that a recorded step can draw."""

import weakref
import zlib
from typing import Any

import torch

from outboard._src.ops.arguments import Ints, height_and_width, integer, invalid, positive
from outboard._src.workspace import Workspace
from outboard.torch._ops.epochs import next_batch
from outboard.torch._persist.keeping import persist
from outboard.torch._tensors.tensor import RemoteTensor
from outboard_protocol.errors import ShapeError, quoted

__all__ = ["Epochs", "random_crop", "random_flip"]

# As an attribute, this would be something that only a recorded step's first call changes.
_rows: weakref.WeakKeyDictionary["Epochs", int] = weakref.WeakKeyDictionary()


class Epochs(torch.nn.Module):
    """Draws batches without replacement, in a new order for each epoch.

    It persists itself in the workspace under its name, and so goes on where it was. Without a
    `seed`, a new one follows `torch.manual_seed`. An epoch's last batch is filled up from the next
    epoch or, with `drop_last`, left out.
    """

    epoch: torch.Tensor  # how many epochs have ended
    taken: torch.Tensor
    seed: torch.Tensor

    def __init__(
        self,
        ws: Workspace,
        name: str,
        batch_size: int,
        *,
        seed: int | None = None,
        drop_last: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.drop_last = name, bool(drop_last)
        self.batch_size = positive(batch_size, "the batch size")
        # A draw here would put a resumed run's generator out of step.
        default = torch.initial_seed() ^ zlib.crc32(repr(name).encode())
        first = (default if seed is None else integer(seed, "the seed")) % 2**63
        for part, number in ("epoch", 0), ("taken", 0), ("seed", first):
            self.register_buffer(part, torch.tensor(number, device="cpu"))
        if persist(ws, **{name: self}).resumed and seed is not None:
            self.seed.fill_(first)

    def next(self, *data: torch.Tensor) -> Any:
        """Return the same rows of each tensor, as a tuple if there are several, and move on."""
        if not all(isinstance(x, RemoteTensor) and not x.requires_grad for x in data):
            raise invalid(
                "Epochs draws from tensors on the device 'outboard' that need no gradient, such as "
                "those of outboard.torch.blob"
            )
        shapes = [list(x.shape) for x in data]
        if not (shapes and all(shape and shape[0] == shapes[0][0] for shape in shapes)):
            raise ShapeError(f"Epochs needs tensors with equally many rows, not shapes {shapes}")
        if self.batch_size > (rows := shapes[0][0]):
            raise invalid(f"a batch cannot have {self.batch_size:,} of only {rows:,} rows")
        if _rows.setdefault(self, rows) != rows:
            raise invalid(
                f"Epochs {quoted(self.name)} has drawn from {_rows[self]:,} rows, so it cannot "
                f"draw from {rows:,} too; give each data set an Epochs with a name of its own"
            )
        position = self.epoch, self.taken, self.seed
        epoch, taken, *batch = next_batch(*position, data, self.batch_size, self.drop_last)
        self.epoch.copy_(epoch)
        self.taken.copy_(taken)
        return batch[0] if len(batch) == 1 else tuple(batch)


def random_crop(images: torch.Tensor, size: Ints, padding: Ints = 0) -> torch.Tensor:
    """Pad each NCHW image with zeros, and cut out a part of `size` at a place of its own.

    The size and the padding are one number, or one for the height and one for the width.
    """
    count, device = _count(images), images.device
    sizes = height_and_width(size, "the size")
    down, across = height_and_width(padding, "the padding")
    padded = torch.nn.functional.pad(images, (across, across, down, down))
    each = torch.arange(count, device=device)[:, None]
    for axis, length in zip((2, 3), sizes, strict=True):
        if (slack := padded.shape[axis] - length) < 0:
            raise invalid(
                f"a crop of {sizes} exceeds images {list(images.shape)} and their padding"
            )
        starts = torch.randint(slack + 1, (count, 1), device=device)
        lines = starts + torch.arange(length, device=device)
        padded = padded.movedim(axis, 1)[each, lines].movedim(1, axis)
    return padded.contiguous()


def random_flip(images: torch.Tensor, p: float = 0.5, *, vertical: bool = False) -> torch.Tensor:
    """Mirror each NCHW image left to right, or top to bottom, with probability `p`."""
    is_flipped = torch.rand(_count(images), 1, 1, 1, device=images.device) < p
    return torch.where(is_flipped, images.flip(2 if vertical else 3), images)


def _count(images: torch.Tensor) -> int:
    if images.ndim != 4:
        raise invalid(f"a batch of NCHW images has 4 axes, not {images.ndim}")
    return len(images)
