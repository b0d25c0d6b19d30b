"""What a model declares of its inputs and outputs, and how a call's arguments must match that."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from outboard._src.tensor import Tensor, learn_specs
from outboard_protocol import wire
from outboard_protocol.errors import (
    DataDependentError,
    DtypeError,
    InvalidArgumentError,
    ShapeError,
    escaped,
    quoted,
)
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

    def spec_of(self, value: Tensor | np.ndarray) -> wire.TensorSpec:
        """Return an input's spec. A trace assumes of it only as much as this port declares."""
        if isinstance(value, np.ndarray):
            return wire.TensorSpec(wire.as_dtype(value.dtype), value.shape)
        return value._spec([k for k, axis in enumerate(self.shape or ()) if isinstance(axis, int)])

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


class Signature:
    def __init__(self, model: str, description: ModelDescription) -> None:
        self._model = model
        self.inputs = {port.name: Port.decode(port) for port in description.inputs}
        self.optional_inputs = {
            item.port.name: Port.decode(item.port) for item in description.optional_inputs
        }
        self.outputs = {port.name: Port.decode(port) for port in description.outputs}
        self._ports = self.inputs | self.optional_inputs

    def takes(self, name: str) -> bool:
        return name in self._ports

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Tensor | np.ndarray]:
        """Return the given inputs by name, the positional ones first and in their order."""
        positional = dict(zip(self.inputs, args, strict=False))
        bound = {**positional, **kwargs}
        is_each_given_once = len(args) + len(kwargs) == len(bound)
        if is_each_given_once and self.inputs.keys() <= bound.keys() <= self._ports.keys():
            learn_specs(bound.values())
            return {name: self._checked(name, value) for name, value in bound.items()}
        problems = [
            *([f"got {len(args)} inputs"] if len(args) > len(self.inputs) else []),
            *(f"has no input {quoted(name)}" for name in kwargs if name not in self._ports),
            *(f"got {quoted(name)} twice" for name in kwargs if name in positional),
            *(f"needs {quoted(name)}" for name in self.inputs if name not in bound),
        ]
        raise InvalidArgumentError(self._complaint(" and ".join(problems)))

    def __str__(self) -> str:
        return f"({self._listed_inputs()}) -> ({', '.join(_entries(self.outputs))})"

    def _checked(self, name: str, value: Any) -> Tensor | np.ndarray:
        port = self._ports[name]
        tensor = value if isinstance(value, Tensor) else _as_array(value, port.dtype)
        try:
            dtype, shape = port.spec_of(tensor)
        except DataDependentError:  # Only a run knows the shape, and its operators check it.
            return tensor
        is_of_dtype = port.dtype is None or port.dtype == dtype
        if not (is_of_dtype and port.allows(shape)):
            kind, given = ShapeError if is_of_dtype else DtypeError, Port(dtype, shape)
            raise kind(self._complaint(f"got {given} for {quoted(name)}"))
        return tensor

    def _complaint(self, problem: str) -> str:
        return f"the model {quoted(self._model)} {problem}; it takes ({self._listed_inputs()})"

    def _listed_inputs(self) -> str:
        optional = [f"{entry} = ..." for entry in _entries(self.optional_inputs)]
        return ", ".join([*_entries(self.inputs), *optional])


def _as_array(value: Any, dtype: np.dtype | None) -> np.ndarray:
    """Convert an input. Numbers and lists take the model's dtype, if they fit it."""
    array = wire.as_array(value)
    is_plain = type(value) in (bool, int, float, np.float64, list, tuple)
    if is_plain and dtype is not None:
        if "float" in dtype.name:
            return np.asarray(value).astype(dtype)
        if array.dtype.kind in "biu" and np.array_equal(array.astype(dtype), array):
            return array.astype(dtype)
    return array


def _entries(ports: Mapping[str, Port]) -> list[str]:
    return [f"{escaped(name)}: {port}" for name, port in ports.items()]
