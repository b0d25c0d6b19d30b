"""Models: ONNX graphs whose weights are a workspace's blobs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from outboard import wire
from outboard.errors import (
    DataDependentError,
    DtypeError,
    InvalidArgumentError,
    ShapeError,
    quoted,
)
from outboard.models.disk import PathLike, as_path
from outboard.models.ports import Port
from outboard.models.remote import RemoteModels
from outboard.profiling.profile import Profile
from outboard.tensor import Tensor, apply_many
from outboard.tracing.trace import current_trace

if TYPE_CHECKING:
    from outboard.workspace import Workspace


class Model:
    """From `ws.load_onnx` or `ws.model`. Calling it gives a dict of its outputs, by name."""

    def __init__(self, workspace: Workspace, remote: RemoteModels, name: str) -> None:
        self._workspace = workspace
        self._remote = remote
        self._description, self._graph = remote.get(name)
        self._on_arrays = workspace.function(self._apply)
        self.name = name
        self.inputs = {port.name: Port.decode(port) for port in self._description.inputs}
        self.outputs = {port.name: Port.decode(port) for port in self._description.outputs}

    @property
    def parameters(self) -> list[str]:
        """The names of the blobs that training should change."""
        return list(self._description.parameters)

    @property
    def blobs(self) -> list[str]:
        """The names of all its blobs: the parameters, and large constants such as masks."""
        return list(self._description.blobs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Arrays give arrays. Inside a function, or given a tensor, it gives tensors."""
        inputs = self._bind(args, kwargs)
        if current_trace() or any(isinstance(value, Tensor) for value in inputs):
            return self._apply(*inputs)
        return self._on_arrays(*inputs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Where the time and memory of such a call go, by node."""
        inputs = self._bind(args, kwargs)
        return dataclasses.replace(self._on_arrays.profile(*inputs), name=self.name)

    def export(self, path: PathLike, *, external_data: bool = False) -> None:
        """Write the model as ONNX, with the weights that it has now.

        With `external_data`, or if they exceed 2 GiB, they go beside it, to PATH.data.
        """
        self._remote.export(self.name, as_path(path), external_data)

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: ({_listed(self.inputs)}) -> ({_listed(self.outputs)})>"

    def _apply(self, *inputs: Any) -> dict[str, Tensor]:
        names = [port.name for port in self._description.outputs]
        ws, trained = self._workspace, set(self.parameters)
        weights = [ws.parameter(blob) if blob in trained else ws[blob] for blob in self.blobs]
        outputs = apply_many("outboard.Call", len(names), *inputs, *weights, body=self._graph)
        return dict(zip(names, outputs, strict=True))

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor | np.ndarray]:
        given = dict(zip(self.inputs, args, strict=False))
        bound = {**given, **kwargs}
        if bound.keys() == self.inputs.keys() and len(args) + len(kwargs) == len(bound):
            return [self._checked(name, bound[name]) for name in self.inputs]
        problems = [
            *([f"got {len(args)} inputs"] if len(args) > len(self.inputs) else []),
            *(f"has no input {quoted(name)}" for name in kwargs if name not in self.inputs),
            *(f"got {quoted(name)} twice" for name in kwargs if name in given),
            *(f"needs {quoted(name)}" for name in self.inputs if name not in bound),
        ]
        raise InvalidArgumentError(self._complaint(" and ".join(problems)))

    def _checked(self, name: str, value: Any) -> Tensor | np.ndarray:
        port = self.inputs[name]
        tensor = value if isinstance(value, Tensor) else _as_array(value, port.dtype)
        try:
            given = Port(wire.as_dtype(tensor.dtype), tensor.shape)
        except DataDependentError:  # only the run can tell, and its operators will
            return tensor
        is_of_dtype = port.dtype is None or port.dtype == given.dtype
        if not (is_of_dtype and port.allows(tensor.shape)):
            kind = ShapeError if is_of_dtype else DtypeError
            raise kind(self._complaint(f"got {given} for {quoted(name)}"))
        return tensor

    def _complaint(self, problem: str) -> str:
        return f"the model {quoted(self.name)} {problem}; it takes ({_listed(self.inputs)})"


def _as_array(value: Any, dtype: np.dtype | None) -> np.ndarray:
    """Python's numbers and lists have no dtype, so they take the model's if they fit it."""
    array = wire.as_array(value)
    is_plain = type(value) in (bool, int, float, list, tuple)
    if is_plain and dtype is not None:
        if "float" in dtype.name:
            return np.asarray(value).astype(dtype)
        if array.dtype.kind in "biu" and np.array_equal(array.astype(dtype), array):
            return array.astype(dtype)
    return array


def _listed(ports: Mapping[str, Port]) -> str:
    return ", ".join(f"{name}: {port}" for name, port in ports.items())
