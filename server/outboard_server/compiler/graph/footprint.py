"""Estimates from a message's bytes, before it is parsed, how much memory it will take.

Two bytes on the wire can become a message of two hundred, so a file's size is no guide.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from outboard_server.compiler.metering import Meter

_VARINT, _FIXED64, LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5  # protobuf's wire types
_FIXED_WIDTHS = {
    **dict.fromkeys([Field.TYPE_FLOAT, Field.TYPE_FIXED32, Field.TYPE_SFIXED32], 4),
    **dict.fromkeys([Field.TYPE_DOUBLE, Field.TYPE_FIXED64, Field.TYPE_SFIXED64], 8),
}
MAX_DEPTH = 128  # Protobuf refuses a message that nests even 100 deep.

# These estimate upb, protobuf's runtime. Its lists double, and keep their old copies until the end.
_BYTES_PER_MESSAGE, _BYTES_PER_DECLARED_FIELD = 96, 12
_BYTES_PER_STRING, _BYTES_PER_NUMBER = 64, 24
_FIELDS_PER_YIELD_POINT = 1024
_CHUNK_BYTES = 1 << 20


@dataclass
class Footprint:
    """The counts of a message's parts at any depth, from which callers estimate their copies."""

    messages: int = 0
    strings: int = 0
    numbers: int = 0
    string_bytes: int = 0
    nbytes: int = 0  # what the parsed message takes


def measure_footprint(serialized: bytes | memoryview, kind: Any, meter: Meter) -> Footprint:
    """Count the parts of a message of the class `kind`, and charge the meter for parsing it."""
    footprint, unpaid, fields = Footprint(), 0, 0
    pending = [(_layout(kind.DESCRIPTOR), fields_in(serialized, 0, len(serialized)))]
    while pending:
        layout, remaining = pending[-1]
        for number, _, start, end in remaining:
            if (fields := fields + 1) % _FIELDS_PER_YIELD_POINT == 0:
                meter.yield_point()
                meter.take(unpaid)
                footprint.nbytes, unpaid = footprint.nbytes + unpaid, 0
            field = layout.fields.get(number)
            if start < 0:
                footprint.numbers += 1
                unpaid += _BYTES_PER_NUMBER
            elif field is None:  # This is a string, or an unknown field, which is kept as it is.
                footprint.strings += 1
                footprint.string_bytes += end - start
                unpaid += _BYTES_PER_STRING + end - start
            elif isinstance(field, int):
                count = (end - start) // field if field else _varints_in(serialized, start, end)
                footprint.numbers += count
                unpaid += _BYTES_PER_STRING + (end - start if field else count * _BYTES_PER_NUMBER)
            elif len(pending) < MAX_DEPTH:
                inner = _layout(field)
                footprint.messages += 1
                unpaid += inner.nbytes
                pending.append((inner, fields_in(serialized, start, end)))
                break
        else:
            pending.pop()
    meter.take(unpaid)
    footprint.nbytes += unpaid
    return footprint


def fields_in(data: bytes | memoryview, position: int, end: int) -> Iterator[tuple[int, ...]]:
    """Yield each field's number, start, start of contents (-1 for a number) and end.

    It stops at the first field that is malformed, as the parser will.
    """
    try:
        while position < end:
            begin, start = position, -1
            tag, position = data[position], position + 1
            if tag >= 0x80:
                tag, position = _varint(data, begin)
            if (wire_type := tag & 7) in (_VARINT, LENGTH_DELIMITED):
                value, position = data[position], position + 1
                if value >= 0x80:
                    value, position = _varint(data, position - 1)
                if wire_type == LENGTH_DELIMITED:
                    start, position = position, position + value
            else:  # A group's start and end tags have no contents, and count as numbers.
                position += 8 if wire_type == _FIXED64 else 4 if wire_type == _FIXED32 else 0
            if position <= end:
                yield tag >> 3, begin, start, position
    except IndexError:
        return


def _varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """Return the value of the varint at `position`, and the position after it."""
    value = 0
    for index in range(10):
        value |= (data[position + index] & 0x7F) << 7 * index
        if data[position + index] < 0x80:
            return value, position + index + 1
    raise IndexError("a varint has at most ten bytes")


def _varints_in(data: bytes | memoryview, start: int, end: int) -> int:
    if end - start < 256:
        return end - start  # For a short field, this upper bound is close enough.
    packed = np.frombuffer(data, np.uint8)[start:end]
    chunks = (packed[at : at + _CHUNK_BYTES] for at in range(0, len(packed), _CHUNK_BYTES))
    return sum(int(np.count_nonzero(chunk < 0x80)) for chunk in chunks)


class _Layout(NamedTuple):
    nbytes: int  # what one such message takes
    # Each non-string field's number maps to its descriptor, or to a packed width (0 for varints).
    fields: dict[int, Any]


@functools.cache
def _layout(descriptor: Any) -> _Layout:
    fields = {
        field.number: field.message_type or _FIXED_WIDTHS.get(field.type, 0)
        for field in descriptor.fields
        if field.type not in (Field.TYPE_STRING, Field.TYPE_BYTES)
    }
    return _Layout(_BYTES_PER_MESSAGE + _BYTES_PER_DECLARED_FIELD * len(descriptor.fields), fields)
