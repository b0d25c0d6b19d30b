"""Models: ONNX graphs whose weights are a workspace's blobs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from outboard._src.blobs import Blobs
from outboard._src.function import Function
from outboard._src.models.definition import Definition
from outboard._src.models.remote import RemoteModels
from outboard._src.models.signature import Port
from outboard._src.modes import current_modes
from outboard._src.profiling.profile import Profile
from outboard._src.tensor import Tensor
from outboard._src.tracing.trace import current_trace
from outboard._src.tracing.updates import eager_updates
from outboard_protocol.disk import PathLike, as_path
from outboard_protocol.errors import BlobNotFoundError, InvalidArgumentError

_Result = TypeVar("_Result")


class Model:
    """From `ws.load_onnx` or `ws.model`. Calling it returns a dict of its outputs, by name.

    It stands for whichever model has its name, and raises ModelNotFoundError while none has.
    """

    def __init__(self, blobs: Blobs, name: str) -> None:
        self.name = name
        self._blobs = blobs
        self._remote = RemoteModels(blobs.remote)
        self._last_seen = self._remote.get(name)
        self._as_step = Function(blobs.executor, self._on_tensors)

    @property
    def inputs(self) -> dict[str, Port]:
        """The dtype and shape of each input that a call must give, by name."""
        return dict(self._current().signature.inputs)

    @property
    def optional_inputs(self) -> dict[str, Port]:
        """The inputs that have a default in the file. A call may give them by name."""
        return dict(self._current().signature.optional_inputs)

    @property
    def outputs(self) -> dict[str, Port]:
        """The dtype and shape of each output, by name."""
        return dict(self._current().signature.outputs)

    @property
    def parameters(self) -> list[str]:
        """The names of the blobs that an optimizer should change."""
        return list(self._current().description.parameters)

    @property
    def blobs(self) -> list[str]:
        """The names of all its blobs: parameters, running statistics and large constants."""
        return list(self._current().description.blobs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Run the model. It returns arrays, or tensors if it is given one or is being traced.

        `training=True` or `False` switches dropout and batch norm, unless the model has an input
        of that name. Without it, the file's own flags decide.
        """
        has_tensors = any(isinstance(x, Tensor) for x in (*args, *kwargs.values()))
        if current_trace() or (has_tensors and _keeps_history()):
            return self._on_tensors(*args, **kwargs)
        return self._with_bound(self._as_step, args, kwargs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure where the time and memory of such a call go, by node."""
        profile = self._with_bound(self._as_step.profile, args, kwargs)
        return dataclasses.replace(profile, name=self.name)

    def export(self, path: PathLike, *, external_data: bool = False) -> None:
        """Write the model as ONNX, with the weights that it has now.

        With `external_data`, or if they exceed 2 GiB, they go beside it, to PATH.data.
        """
        self._remote.export(self.name, as_path(path), external_data)

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {self._last_seen.signature}>"

    def _current(self) -> Definition:
        """Ask the server for the latest version. A trace in progress then depends on that."""
        self._last_seen = definition = self._remote.get(self.name, self._last_seen)
        if (trace := current_trace()) and trace.remote.is_same(self._blobs.remote):
            trace.assumed_models.setdefault(self.name, definition.version)
        elif trace:
            trace.foreign_models.setdefault(
                (self._blobs.remote, self.name), definition.version.hex()
            )
        return definition

    def _on_tensors(self, /, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        definition, weights = self._current_with_weights()
        inputs, training = _bind(definition, args, kwargs)
        return definition.apply(self._blobs, inputs, weights, training)

    def _current_with_weights(self) -> tuple[Definition, dict[str, Tensor]]:
        """Read the blobs, and start again if the model was replaced meanwhile."""
        definition = self._current() if current_trace() else self._last_seen
        while True:
            try:
                weights = definition.read_weights(self._blobs)
            except BlobNotFoundError:
                if (latest := self._current()) is definition:
                    raise
            else:
                if (latest := self._current()) is definition:
                    return definition, weights
            definition = latest

    def _with_bound(
        self, run: Callable[..., _Result], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> _Result:
        """Call `run` with arguments for the version last seen, which spares a round trip."""
        while True:
            definition = self._last_seen
            try:
                inputs, training = _bind(definition, args, kwargs)
                # They stay positional, since a replacement may have other names or another order.
                positional = [inputs.pop(name) for name in list(inputs)[: len(args)]]
                if training is not None:
                    inputs["training"] = training
                return run(*positional, **inputs)
            except InvalidArgumentError:
                if self._current() is definition:
                    raise


def _keeps_history() -> bool:
    """Whether a call on eager tensors must be an eager operation, rather than one traced step."""
    return current_modes.get().tracks_gradients or eager_updates.get() is not None


def _bind(
    definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], bool | None]:
    """Return the inputs by name, and the mode that is asked for."""
    if "training" not in kwargs or definition.signature.takes("training"):
        return definition.signature.bind(args, kwargs), None
    inputs = dict(kwargs)
    training = inputs.pop("training")
    if not isinstance(training, bool | np.bool_ | None):
        raise InvalidArgumentError(
            f"training must be True, False or None, not of type {type(training).__name__}"
        )
    return definition.signature.bind(args, inputs), None if training is None else bool(training)
