"""Keeps large tensors' data out of protobuf, which would copy it to parse, to read and to encode.

In a message, a random key stands for the data. The two are swapped in the file's bytes.
"""

import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from outboard_server.compiler.graph.footprint import LENGTH_DELIMITED, MAX_DEPTH, fields_in
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.onnx.tensors import SMALL_BYTES

Weights = Mapping[bytes, np.ndarray]  # the bytes that each key stands for

# These fields lead to a tensor's data. `tensors.tensors_in` follows the same ones.
_DATA_PATHS = {
    "ModelProto": ("graph", "functions"),
    "FunctionProto": ("node", "attribute_proto"),
    "GraphProto": ("node", "initializer"),
    "NodeProto": ("attribute",),
    "AttributeProto": ("t", "g"),
    "TensorProto": ("raw_data",),
}
_KEY_BYTES = 16
_BYTES_PER_SPLICE = 1000  # for Python's objects
_FIELDS_PER_YIELD_POINT = 4096


def new_key() -> bytes:
    return secrets.token_bytes(_KEY_BYTES)


def without_weights(file: np.ndarray, meter: Meter) -> tuple[bytes, Weights]:
    """Return the file with a key in place of each large `raw_data`, and the data of each key."""
    weights = {}

    def set_aside(data: np.ndarray) -> np.ndarray:
        weights[key := new_key()] = data
        return np.frombuffer(key, np.uint8)

    parts = _Splicer(file, SMALL_BYTES + 1, set_aside, meter).parts()
    meter.take(sum(map(len, parts)))
    return b"".join(part.data for part in parts), weights


def with_weights(serialized: bytes, weights: Weights, meter: Meter) -> list[np.ndarray]:
    """Return the parts of a file that has the data in place of each key. None is a copy."""

    def look_up(data: np.ndarray) -> np.ndarray | None:
        return weights.get(data.tobytes()) if len(data) == _KEY_BYTES else None

    return _Splicer(np.frombuffer(serialized, np.uint8), _KEY_BYTES, look_up, meter).parts()


class _Splicer(NamedTuple):
    """Puts what `replace` returns in place of each `raw_data` that is long enough."""

    file: np.ndarray
    shortest: int
    replace: Callable[[np.ndarray], np.ndarray | None]
    meter: Meter

    def parts(self) -> list[np.ndarray]:
        return self._splice(onnx.ModelProto.DESCRIPTOR, 0, len(self.file), 0) or [self.file]

    def _splice(self, descriptor: Any, start: int, end: int, depth: int) -> list[np.ndarray]:
        """Return the parts of one message, or an empty list if it stays as it is."""
        file, shortest, replace, meter = self
        if descriptor is None:
            return [] if (new := replace(file[start:end])) is None else [new]
        fields = (descriptor.fields_by_name[name] for name in _DATA_PATHS[descriptor.name])
        children = {field.number: field.message_type for field in fields}
        parts, kept_from = [], start
        for count, (number, begin, first, last) in enumerate(fields_in(file.data, start, end)):
            if count % _FIELDS_PER_YIELD_POINT == 0:
                meter.yield_point()
            if first < 0 or last - first < shortest or number not in children or depth > MAX_DEPTH:
                continue
            if contents := self._splice(children[number], first, last, depth + 1):
                meter.take(_BYTES_PER_SPLICE)
                tag, length = number << 3 | LENGTH_DELIMITED, sum(map(len, contents))
                heading = np.array([*_varint(tag), *_varint(length)], np.uint8)
                parts += [file[kept_from:begin], heading, *contents]
                kept_from = last
        return [*parts, file[kept_from:end]] if parts else []


def _varint(value: int) -> list[int]:
    return [value] if value < 0x80 else [value & 0x7F | 0x80, *_varint(value >> 7)]
