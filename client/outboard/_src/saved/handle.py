"""The body of a loaded function, which follows whatever is saved under its name."""

from functools import partial
from typing import Any

from outboard._src.blobs import Blobs
from outboard._src.saved import storage
from outboard._src.tracing.trace import current_trace
from outboard._src.transport.transfers import download_graph
from outboard_protocol.errors import StaleGraphError, quoted
from outboard_protocol.v1.models_pb2 import GetModelRequest
from outboard_protocol.v1.models_pb2_grpc import ModelsStub


class Handle:
    """Asks the server for the latest version at each call. `Function` calls it only to trace."""

    def __init__(self, blobs: Blobs, name: str) -> None:
        self.__name__ = name
        self._remote = blobs.remote
        self._blobs = blobs
        self._last_seen = storage.fetch(blobs, name)

    @property
    def saved_tf32(self) -> bool:
        return self._last_seen.tf32

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        name = self.__name__
        self._last_seen = function = storage.fetch(self._blobs, name, self._last_seen)
        for model, version in function.assumed_models.items():
            if not self._has_model(model, version):
                raise StaleGraphError(
                    f"the function {quoted(name)} was saved with the graph of the model "
                    f"{quoted(model)}, which has been replaced by another; save the function again"
                )
        if (trace := current_trace()) and trace.remote.is_same(self._remote):
            trace.assumed_functions.setdefault(name, function.version)
            trace.assumed_models = function.assumed_models | trace.assumed_models
        return function(*args, **kwargs)

    def _has_model(self, name: str, version: bytes) -> bool:
        request = GetModelRequest(name=name, known_version=version)
        read = partial(download_graph, quoted(name))
        return self._remote.download(ModelsStub, "GetModel", request, read)[0].version == version
