"""The tie between one of the program's objects and the blobs under a prefix.

The object has *fixed tensors*, such as a module's parameters, which take their blobs' values in
place. It may also have a *state*, such as an optimizer's, which is loaded as a whole. All of that
state but its tensors on the device is JSON in one more blob, the *description*.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from outboard._src.workspace import Workspace
from outboard.torch._lazy import blobs, dtypes, record
from outboard.torch._lazy.values import Blob, Layout, Storage, Value
from outboard.torch._persist import trees
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import DEVICE, RemoteTensor, set_data, view_of
from outboard_protocol import wire
from outboard_protocol.errors import BlobNotFoundError, Error, InvalidArgumentError, quoted

Specs = Mapping[str, wire.TensorSpec]


class Found(NamedTuple):
    """What a workspace has under a prefix."""

    specs: Specs
    description: bytes | None


class Kept:
    """Each subclass says what the fixed tensors and the state of one kind of object are."""

    def __init__(self, prefix: str, thing: Any) -> None:
        self.prefix = prefix
        self.thing = thing
        self.storages: dict[str, Storage] = {}  # These are bound to its blobs, by their names.
        self.description = f"{prefix}/.json"  # the name of that blob
        self._seen: list[tuple[torch.Tensor, Storage | None]] = []
        self._copies: dict[str, tuple[Value | bytes, Value]] = {}  # what was copied, and its copy

    def fixed(self) -> dict[str, torch.Tensor]:
        """Return the fixed tensors, by the names of their blobs."""
        return {}

    def taken(self) -> set[Storage]:
        """Return the storages that another module should leave to this object."""
        return set(self.storages.values())

    def state(self) -> Any:
        return None

    def scheduled(self) -> Any:
        """Return the part of the state that may begin to change at any step. This must be quick."""
        return {}

    def load(self, state: Any) -> None:
        pass

    def prefer_names(self, specs: Specs) -> None:
        """Of a tied tensor's names, take the one that has a blob."""

    def check(self, state: Any, specs: Specs) -> None:
        """Raise unless the object can take this state. `specs` are of its other blobs."""

    def start(self) -> None:
        """Get ready to be kept in blobs that do not exist yet."""

    def catch_up(self) -> None:
        """Do what is left to do once all objects have taken their blobs' values."""

    def note(self, steps: Mapping[Any, int]) -> None:
        """Take note before a commit, with which each optimizer's count changes by so much."""

    def end(self) -> None:
        for name in list(self.storages):
            self._release(name)

    def mismatch(self, problem: str) -> Error:
        return InvalidArgumentError(
            f"the blobs under {quoted(self.prefix)} do not fit this {type(self.thing).__name__}: "
            f"{problem}. To start afresh, use another workspace or another keyword"
        )

    # From the blobs to the object

    def find(self, workspace: Workspace, all_specs: Specs) -> Found | None:
        """Return its blobs if there are any, and raise unless they fit. The object is unchanged."""
        specs = {n: s for n, s in all_specs.items() if n.partition("/")[0] == self.prefix}
        if not specs:
            return None
        others, state, text = dict(specs), None, None
        if others.pop(self.description, None):
            text = workspace._remote.fetch(self.description).tobytes()
            try:
                state = trees.decode(text, others.pop)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise self.mismatch(f"their description is damaged ({error!r})") from None
        self.prefer_names(others)
        self.check(state, others)
        for name, tensor in self.fixed().items():
            if (spec := specs.get(name)) != (wanted := blobs.spec_of(Layout.of(tensor))):
                found = (
                    f"is {_text(spec)}, and the tensor {_text(wanted)}" if spec else "is missing"
                )
                raise self.mismatch(f"{quoted(name)} {found}")
        return Found(specs, text)

    def adopt(self, found: Found) -> None:
        """Take the blobs' values. Only the description is downloaded, and nothing is uploaded."""
        earlier, self.storages, self._copies = self.storages, {}, {}

        def tensor_of(name: str) -> RemoteTensor:
            """Return a blob as a tensor. Whatever refers to its earlier storage follows it too."""
            storage, spec = earlier.get(name), found.specs[name]
            if storage and blobs.spec_of(storage.layout) == spec:
                del earlier[name]
            else:
                storage = Storage(Layout.contiguous(dtypes.from_numpy(spec.dtype), spec.shape))
            self.storages[name] = storage
            blobs.adopt(storage, name)
            return view_of(storage, storage.layout)

        def count_as_copy(name: str, source: Value | bytes) -> None:
            self._copies[name] = source, access.read(tensor_of(name))

        parts = {}
        with torch.inference_mode(False), torch.no_grad():
            for name, tensor in self.fixed().items():
                if not isinstance(tensor, RemoteTensor):
                    set_data(tensor, torch.empty_like(tensor, device=DEVICE))
                if storage := whole_storage(tensor):
                    earlier[name] = storage
                    tensor_of(name)
                else:
                    parts[name] = tensor.copy_(tensor_of(name))
            for name, part in parts.items():
                count_as_copy(name, part._storage.value)
            if found.description is not None:
                self.load(trees.decode(found.description, tensor_of))
                count_as_copy(self.description, found.description)
        for name, storage in earlier.items():
            blobs.lose(storage, BlobNotFoundError(f"the blob {quoted(name)} has been replaced"))
        self._see(self.fixed())

    # From the object to the blobs

    def has_changed(self) -> bool:
        """Whether a tensor has been written or replaced. Other changes wait for one of those."""
        values = (storage.value for storage in self.storages.values())
        return (
            any(value and type(value.place) is not Blob for value in values)
            or any(getattr(tensor, "_storage", None) is not seen for tensor, seen in self._seen)
            or any(type(x) is Value and not x.storage for x, _ in self._copies.values())
        )

    def contents(self) -> dict[str, torch.Tensor | bytes]:
        """Return what the blobs should hold. A tensor that has left the device is left out."""
        self._see(fixed := self.fixed())
        contents: dict[str, Any] = {n: x for n, x in fixed.items() if isinstance(x, RemoteTensor)}
        if (state := self.state()) is not None:
            text, tensors = trees.encode(state, self.prefix)
            contents |= {**tensors, self.description: text}
        return contents

    def commit(self, contents: Mapping[str, torch.Tensor | bytes]) -> None:
        """Have the next send bring the blobs up to date."""
        for name, storage in list(self.storages.items()):
            stays = name in self._copies or whole_storage(contents.get(name)) is storage
            if name not in contents or not stays:
                self._release(name)
        for name, content in contents.items():
            if not isinstance(content, bytes):
                access.read(content)  # This gives a value to a tensor that has never been written.
            own = whole_storage(content)
            if own and _is_free_for(own, name):
                self._bind(own, name)
            else:
                self._copy(name, content)

    def leave_description(self) -> None:
        """Let a job write the description, until the object's state changes again."""
        text, _ = trees.encode(self.state(), self.prefix)
        if self.description in self._copies:
            self._copies[self.description] = text, self._copies[self.description][1]

    def hold_back(self) -> None:
        """Keep the next send from changing the blobs. A later commit makes up for that."""
        for storage in self.storages.values():
            if storage.value and storage.value.place is None:
                storage.blob = None

    def _copy(self, name: str, content: Any) -> None:
        """Keep a copy of what cannot be bound: a part of a storage, one that is taken, or JSON."""
        source = content if isinstance(content, bytes) else content._storage.value
        copied, copy = self._copies.get(name, (None, None))
        if copy and copied == source and not isinstance(copy.place, Error):
            self._bind(self.storages[name], name)
            return
        if isinstance(content, bytes):
            upload = Value(np.frombuffer(content, np.uint8))
            content = access.as_tensor(upload, torch.uint8, (len(content),))
        self._bind(storage := copy_of(content), name)
        assert storage.value
        self._copies[name] = source, storage.value

    def _bind(self, storage: Storage, name: str) -> None:
        if self.storages.get(name, storage) is not storage:
            self._release(name)
        blobs.bind(storage, name)
        self.storages[name] = storage

    def _release(self, name: str) -> None:
        is_copy = self._copies.pop(name, None)  # Nothing else refers to a copy's storage.
        if _is_free_for(storage := self.storages.pop(name), name) and not is_copy:
            blobs.release(storage)

    def _see(self, fixed: Mapping[str, torch.Tensor]) -> None:
        self._seen = [(tensor, getattr(tensor, "_storage", None)) for tensor in fixed.values()]


def whole_storage(x: object) -> Storage | None:
    """Return a tensor's storage if the storage's value is the tensor's."""
    return x._storage if isinstance(x, RemoteTensor) and access.is_whole(x) else None


def copy_of(tensor: RemoteTensor) -> Storage:
    value = record.node("onnx.Identity", access.read(tensor))
    return access.as_tensor(value, tensor.dtype, tensor.shape)._storage


def _is_free_for(storage: Storage, name: str) -> bool:
    return storage.blob is None or storage.blob.name == name


def _text(spec: wire.TensorSpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"
