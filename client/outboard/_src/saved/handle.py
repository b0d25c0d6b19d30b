"""The body of a loaded function, which follows whatever is saved under its name."""

from typing import Any

from outboard._src.models.remote import RemoteModels
from outboard._src.saved import storage
from outboard._src.tracing.trace import current_trace
from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol.errors import StaleGraphError, quoted


class Handle:
    """It asks the server whenever it is called, which for a traced function is only to trace it."""

    def __init__(self, remote: RemoteWorkspace, name: str, blobs: Any) -> None:
        self.__name__ = name
        self._remote = remote
        self._blobs = blobs
        self._last_seen = storage.fetch(remote, name, blobs)

    @property
    def saved_tf32(self) -> bool:
        return self._last_seen.tf32

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        name = self.__name__
        self._last_seen = function = storage.fetch(self._remote, name, self._blobs, self._last_seen)
        for model, version in function.assumed_models.items():
            if not RemoteModels(self._remote).has_version(model, version):
                raise StaleGraphError(
                    f"the function {quoted(name)} was saved with the graph of the model "
                    f"{quoted(model)}, which has been replaced by another; save the function again"
                )
        if (trace := current_trace()) and trace.remote.is_same(self._remote):
            trace.assumed_functions.setdefault(name, function.version)
            trace.assumed_models = function.assumed_models | trace.assumed_models
        return function(*args, **kwargs)
