"""Workspaces: named blobs on a device, and the graphs registered to run on them."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from outboard.errors import GraphNotFoundError, WorkspaceNotFoundError, quoted, suggestion
from outboard_kernels.backend import Buffer
from outboard_kernels.program import Spec
from outboard_server.compiler.scope import missing_blob
from outboard_server.graph.model import Function
from outboard_server.models.model import Model
from outboard_server.runtime import run
from outboard_server.runtime.device import Device, Devices, cache_weight
from outboard_server.runtime.interrupt import Interrupt
from outboard_server.runtime.sessions import Sessions
from outboard_server.runtime.state import State

_FUNCTION_BYTES = 256 << 20


class SavedFunction(NamedTuple):
    """As its client sent it."""

    interface: bytes
    arrays: list[np.ndarray]  # the serialized graph, then its constants


class Workspace:
    """The caller keeps `feed`, `fetch`, `delete` and `run` to one at a time."""

    def __init__(self, name: str, devices: Devices) -> None:
        self.name = name
        self.is_deleted = False
        self.sessions = Sessions()
        self.saved_functions: dict[str, SavedFunction] = {}
        self.models: dict[str, Model] = {}
        self._devices = devices
        self._state = State(devices.default.backend)
        self._blobs = self._state.blobs
        self._functions_lock = threading.Lock()
        self._functions: LRUCache[str, Function] = LRUCache(
            _FUNCTION_BYTES, lambda function: cache_weight(function.nbytes, _FUNCTION_BYTES)
        )

    def specs(self, names: Sequence[str] = ()) -> dict[str, Spec]:
        """Of those blobs that exist among `names`, or of all."""
        found = ((name, self._blobs.get(name)) for name in names or list(self._blobs))
        return {name: buffer.spec for name, buffer in found if buffer}

    def feed(self, name: str, array: np.ndarray) -> None:
        self._require_existence()
        self._blobs[name] = self._state.home.upload(array, self._blobs.get(name))

    def feed_together(self, arrays: Mapping[str, np.ndarray]) -> None:
        """All of the blobs, or none if one does not fit."""
        self._require_existence()
        self._blobs.update({name: self._state.home.upload(a) for name, a in arrays.items()})

    def fetch(self, name: str) -> np.ndarray:
        """A version that later changes leave alone."""
        return self._state.home.download(self._blob(name))

    def delete(self, name: str) -> None:
        self._blob(name)
        del self._blobs[name]

    def register(self, function: Function) -> None:
        self._devices.named(function.device)
        with self._functions_lock:
            self._functions[function.handle] = function

    def describe(
        self, function: Function, feeds: Sequence[Spec], interrupt: Interrupt
    ) -> list[Spec]:
        return run.describe(self._state, function, feeds, interrupt.check)

    def run(
        self,
        handle: str,
        inputs: Sequence[np.ndarray | Buffer],
        interrupt: Interrupt,
        options: run.Options = run.Options(),  # noqa: B008  # it is immutable
        repeats: int = 0,
    ) -> list[Any]:
        def checkpoint() -> None:
            self._require_existence()
            interrupt.check()

        with self._functions_lock:
            function = self._functions.get(handle)
        if function is None:
            raise GraphNotFoundError(f"no graph is registered as {quoted(handle)}")
        device = self._devices.named(function.device)
        for _ in range(1 + repeats):
            checkpoint()
            outputs = run.Run(device, self._state, function, inputs, options, checkpoint).execute()
        return outputs

    def close(self) -> None:
        """Stop its runs, and free what open streams would otherwise keep."""
        self.is_deleted = True
        self.sessions.clear()

    def _blob(self, name: str) -> Buffer:
        self._require_existence()
        if name not in self._blobs:
            raise missing_blob(name, self._blobs)
        return self._blobs[name]

    def _require_existence(self) -> None:
        if self.is_deleted:
            raise WorkspaceNotFoundError(f"the workspace {quoted(self.name)} has been deleted")


class Workspaces:
    """A server's workspaces, and the one place that decides which device each lives on."""

    def __init__(self, device: Device) -> None:
        self.devices = Devices(device)
        self._by_name: dict[str, Workspace] = {}

    def names(self) -> list[str]:
        return sorted(self._by_name)

    def open(self, name: str) -> None:
        if name not in self._by_name:
            self._by_name[name] = Workspace(name, self.devices)

    def find(self, name: str) -> Workspace:
        if name not in self._by_name:
            hint = suggestion(name, self._by_name)
            raise WorkspaceNotFoundError(f"there is no workspace {quoted(name)}{hint}")
        return self._by_name[name]

    def delete(self, name: str) -> None:
        self.find(name).close()
        del self._by_name[name]
