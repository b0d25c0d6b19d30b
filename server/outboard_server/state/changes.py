"""A change to a workspace, as data: it can be weighed and written to disk before it is made."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from outboard_server.compiler.onnx.model import Model
from outboard_server.execution.device import Device
from outboard_server.execution.outputs import Outputs
from outboard_server.execution.quotas.budget import Tags
from outboard_server.execution.residency import ManagedTensor
from outboard_server.state import streams as random_streams
from outboard_server.state.contents import (
    Access,
    Contents,
    Image,
    JobRecord,
    Part,
    SavedFunction,
    stored_bytes,
)
from outboard_server.state.receipts import CallId
from outboard_server.state.streams import StreamKey
from outboard_server.state.tags import difference

_Value = TypeVar("_Value")

_NOTHING: Mapping[Any, Any] = MappingProxyType({})


class NewReceipt(NamedTuple):
    """The record that a call was applied. A retry is answered from it, and not applied again."""

    call: CallId
    runs: int = 1
    outputs: Outputs | None = None
    is_saved: bool = True  # A call that changed only a session is forgotten with it, at a restart.


class Change(NamedTuple):
    """What to set in a workspace. In each mapping, a value of None deletes the name."""

    blobs: Mapping[str, ManagedTensor | None] = _NOTHING
    streams: Mapping[StreamKey, ManagedTensor] = _NOTHING
    saved_functions: Mapping[str, SavedFunction | None] = _NOTHING
    models: Mapping[str, Model | None] = _NOTHING
    jobs: Mapping[str, JobRecord | None] = _NOTHING
    grants: Mapping[str, Access | None] = _NOTHING
    contents: Contents | None = None  # This replaces all contents, as restoring a checkpoint does.
    home: Device | None = None  # The workspace moves there.
    receipt: NewReceipt | None = None
    # Revisions are counted so that a client can learn that a crash undid one which it saw. A change
    # that is on disk before it is made, or that no client can see, need not count.
    is_revision: bool = True

    def growth(self, image: Image) -> int:
        """Return the bytes that the change adds to the image, or as a negative number frees."""
        contents = image.contents
        growth = self.contents.nbytes - contents.nbytes if self.contents else 0
        for name, blob in self.blobs.items():
            growth += stored_bytes(name, blob.spec) if blob else 0
            growth -= stored_bytes(name, old.spec) if (old := contents.blobs.get(name)) else 0
        if self.saved_functions or self.models or self.jobs:
            growth += _growth(contents.saved_functions, self.saved_functions)
            growth += _growth(contents.models, self.models) + _growth(image.jobs, self.jobs)
        return growth

    def tags(self, image: Image) -> Tags:
        """Return the tags that are a part of that `growth`."""
        blobs = image.contents.blobs
        if self.contents:
            return difference(self.contents.blobs.values(), blobs.values())
        return difference(self.blobs.values(), map(blobs.get, self.blobs))

    def displaced(self, image: Image) -> list[Part]:
        """Return the parts of the image that the change replaces or deletes."""
        contents = image.contents
        parts = contents.parts() if self.contents else []
        parts += filter(None, map(contents.blobs.get, self.blobs))
        parts += filter(None, map(contents.saved_functions.get, self.saved_functions))
        parts += filter(None, map(contents.models.get, self.models))
        for name in self.jobs.keys() & image.jobs.keys():
            kept = new.tensors if (new := self.jobs[name]) else ()
            parts += set(image.jobs[name].tensors).difference(kept)
        return parts

    def apply_to(self, image: Image) -> None:
        """Change the image. Small dicts are replaced whole, since others iterate over them."""
        if self.contents:
            image.contents = self.contents.copy()
        if self.home:
            image.device = self.home.name
        contents = image.contents
        for name, blob in self.blobs.items():
            if blob:
                contents.blobs[name] = blob
            else:
                del contents.blobs[name]
        for key, state in self.streams.items():
            random_streams.keep(contents.streams, key, state)
        if self.saved_functions or self.models or self.jobs or self.grants:
            contents.saved_functions = _updated(contents.saved_functions, self.saved_functions)
            contents.models = _updated(contents.models, self.models)
            image.jobs = _updated(image.jobs, self.jobs)
            image.grants = _updated(image.grants, self.grants)
        if self.is_revision:
            image.history.advance()


def feeding(arrays: Mapping[str, np.ndarray]) -> Change:
    """Return the change that sets blobs. They wait in host memory until a run needs them."""
    return Change(blobs={name: ManagedTensor(array) for name, array in arrays.items()})


def _growth(old: Mapping[str, Any], new: Mapping[str, Any]) -> int:
    added = sum(part.nbytes for part in new.values() if part)
    return added - sum(old[name].nbytes for name in new if name in old)


def _updated(old: dict[str, _Value], new: Mapping[str, _Value | None]) -> dict[str, _Value]:
    if not new:
        return old
    return {name: value for name, value in {**old, **new}.items() if value is not None}
