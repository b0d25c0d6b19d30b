"""The messages of Feed, Fetch and Run, written and read with as few copies as gRPC allows.

Protobuf copies a `bytes` field twice on the way in and three times on the way out. But fields may
come in any order, so we put `data` first and handle it ourselves. The result is ordinary protobuf.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import Message

from outboard_protocol import wire
from outboard_protocol.v1 import service_pb2 as pb

_Message = TypeVar("_Message", bound=Message)

_LENGTH_DELIMITED = 2  # protobuf's wire type of `bytes`
_WORTH_A_VIEW = 1 << 14  # For a smaller message, copying is quicker than finding the data.


class Frame(NamedTuple, Generic[_Message]):
    """A message that has arrived. Read its data here, and its other fields in `header`."""

    header: _Message
    data: bytes | memoryview


class Framing(Generic[_Message]):
    def __init__(self, kind: type[_Message]) -> None:
        self._kind = kind
        self._tag = _varint(kind.DESCRIPTOR.fields_by_name["data"].number << 3 | _LENGTH_DELIMITED)

    def write(self, header: _Message | None, arrays: Iterable[np.ndarray]) -> Iterator[bytes]:
        """Yield one or more serialized messages, with the header's fields in the first."""
        for pieces in wire.cut(arrays):
            yield self.message(header, pieces)
            header = None

    def message(self, header: _Message | None, pieces: Sequence[Any]) -> bytes:
        """Serialize a message whose data is the pieces, which are bytes or row-major arrays."""
        size = sum([len(piece) if type(piece) is bytes else piece.nbytes for piece in pieces])
        fields = b"" if header is None else header.SerializeToString()
        return b"".join([self._tag, _varint(size), *pieces, fields])

    def read(self, serialized: bytes) -> Frame[_Message]:
        view = b""
        if len(serialized) > _WORTH_A_VIEW and serialized.startswith(self._tag):
            view, serialized = _split(serialized, len(self._tag))
        message: Any = self._kind.FromString(serialized)
        return Frame(message, message.data or view)  # In protobuf, a field's last value wins.


def field_header(number: int, size: int) -> bytes:
    """Return what precedes the contents of a field of the type `bytes`."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(size)


def _varint(number: int) -> bytes:
    digits = []
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])


def _split(serialized: bytes, start: int) -> tuple[Any, bytes]:
    """Split off the field whose length is at `start`. Protobuf is left to report a bad length."""
    size = 0
    for position, digit in enumerate(serialized[start : start + 5]):
        size |= (digit & 0x7F) << 7 * position
        if digit < 0x80:
            first = start + position + 1
            if first + size <= len(serialized):
                return memoryview(serialized)[first : first + size], serialized[first + size :]
            break
    return b"", serialized


FEED_REQUESTS = Framing(pb.FeedRequest)
FETCH_RESPONSES = Framing(pb.FetchResponse)
RUN_REQUESTS = Framing(pb.RunRequest)
RUN_RESPONSES = Framing(pb.RunResponse)
