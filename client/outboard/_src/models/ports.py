"""What a model declares of its inputs and outputs."""

from typing import NamedTuple, Self

import numpy as np

from outboard_protocol import wire
from outboard_protocol.errors import escaped
from outboard_protocol.v1.models_pb2 import ModelDescription


class Port(NamedTuple):
    """A model's input or output. None stands for whatever the file leaves open."""

    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None  # A str names an axis of any length.

    @classmethod
    def decode(cls, message: ModelDescription.Port) -> Self:
        shape = tuple(a.length if a.HasField("length") else a.name or None for a in message.shape)
        dtype = wire.decode_dtype(message.dtype) if message.dtype else None
        return cls(dtype, shape if message.has_shape else None)

    def allows(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            declared == length or not isinstance(declared, int)
            for declared, length in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        axes = ["..."] if self.shape is None else ["?" if a is None else str(a) for a in self.shape]
        return f"{'any' if self.dtype is None else self.dtype}[{escaped(', '.join(axes))}]"
