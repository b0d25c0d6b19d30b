"""References to blobs: names that remember their net."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias

from outboard.caffe2 import scope
from outboard_protocol.errors import InvalidArgumentError, escaped


class NetLike(Protocol):
    """What a blob needs of its `Net`: a method for each operator."""

    def __getattr__(self, op_type: str) -> Callable[..., Any]: ...


class BlobReference:
    """A blob's full name, which no name scope changes. It compares and hashes as that string.

    `blob.Relu([], "y")` adds an operator to the blob's net, with the blob as its first input.
    """

    def __init__(self, name: Blob, net: NetLike | None = None) -> None:
        self._name = blob_name(name)
        self._from_net = net
        self.meta: dict[str, Any] = {}

    def Net(self) -> Any:
        """Return the `core.Net` that made this blob, or None."""
        return self._from_net

    def GetNameScope(self) -> str:
        return self._name.removesuffix(self.GetUnscopedName())

    def GetUnscopedName(self) -> str:
        return self._name.rpartition(scope._NAMESCOPE_SEPARATOR)[2]

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f'BlobReference("{escaped(self._name)}")'

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blob) and self._name == blob_name(other)

    def __lt__(self, other: Blob) -> bool:
        return self._name < blob_name(other)

    def __add__(self, suffix: str) -> BlobReference:
        return BlobReference(self._name + suffix, self._from_net)

    def __radd__(self, prefix: str) -> BlobReference:
        return BlobReference(prefix + self._name, self._from_net)

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        require_operator_name(self, op_type)
        if self._from_net is None:
            raise AttributeError(f"{self!r} belongs to no net, so use net.{op_type}([blob, ...])")
        add = getattr(self._from_net, op_type)
        return lambda inputs=(), *args, **kwargs: add([self, *references(inputs)], *args, **kwargs)


Blob: TypeAlias = str | bytes | BlobReference
Blobs: TypeAlias = Blob | Iterable[Blob]


def blob_name(blob: Blob) -> str:
    if not isinstance(blob, Blob):
        raise InvalidArgumentError(f"a blob is named by a str or a BlobReference, not {blob!r:.80}")
    return blob.decode() if isinstance(blob, bytes) else str(blob)


def ScopedName(name: Blob) -> str:
    """Return the name with the current name scope before it."""
    return scope.CurrentNameScope() + blob_name(name)


def ScopedBlobReference(name: Blob, net: NetLike | None = None) -> BlobReference:
    """Return a reference to the blob of this name in the current name scope."""
    return BlobReference(ScopedName(name), net)


def listed(blobs: Blobs) -> list[Blob]:
    return list(blobs) if isinstance(blobs, Iterable) and not isinstance(blobs, Blob) else [blobs]


def references(blobs: Blobs) -> list[BlobReference]:
    """Return references to one blob or several, applying the name scope to plain strings."""
    return [b if isinstance(b, BlobReference) else ScopedBlobReference(b) for b in listed(blobs)]


def require_operator_name(owner: object, name: str) -> None:
    """Raise AttributeError unless the name is capitalised. Only the server knows if it exists."""
    if not name[:1].isupper():
        raise AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")
