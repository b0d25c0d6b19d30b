"""Tensors of int4 and uint4, which stay packed as uint8.

A file packs all of a tensor's elements in pairs. A blob starts each row of the last axis on a new
byte, as kernels need it, and so differs from the file only if that axis has an odd length.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from onnx import TensorProto

from outboard_protocol import wire
from outboard_protocol.errors import DtypeError, ShapeError, quoted
from outboard_protocol.graph import Node
from outboard_server.compiler.metering import Meter

TYPES: dict[int, str] = {TensorProto.INT4: "int4", TensorProto.UINT4: "uint4"}

# Only these operators take such tensors, as their data and their zero points, at these positions.
_READERS = {"DequantizeLinear": (0, 2), "GatherBlockQuantized": (0, 3)}
_REPACKING_COPIES = 7  # Moving codes takes this many times their packed size.


def spec_in_file(tensor: TensorProto) -> wire.TensorSpec:
    return wire.TensorSpec(np.dtype(np.uint8), (-(-math.prod(tensor.dims) // 2),))


def spec_in_blob(tensor: TensorProto) -> wire.TensorSpec:
    *leading, length = tensor.dims or [1]
    return wire.TensorSpec(np.dtype(np.uint8), (*leading, -(-length // 2)))


def embedded_bytes(tensor: TensorProto) -> np.ndarray:
    if tensor.raw_data:
        return np.frombuffer(tensor.raw_data, np.uint8).copy()
    return np.array(tensor.int32_data, np.int32).astype(np.uint8)


def as_in_blob(tensor: TensorProto, data: np.ndarray, meter: Meter) -> np.ndarray:
    if tensor.data_type not in TYPES:
        return data
    spec = spec_in_blob(tensor)
    if spec.nbytes != data.nbytes:
        data = _repacked(data, math.prod(tensor.dims), tensor.dims[-1], meter)
    return data.reshape(spec.shape)


def as_in_file(tensor: TensorProto, blob: np.ndarray, meter: Meter) -> np.ndarray:
    if tensor.data_type not in TYPES or blob.nbytes == spec_in_file(tensor).nbytes:
        return blob
    return _repacked(blob, tensor.dims[-1], math.prod(tensor.dims), meter).reshape(-1)


def tell_readers(
    stored: Mapping[str, TensorProto], nodes: Iterable[Node], outputs: Iterable[str]
) -> None:
    """Give each reader of a packed tensor the attributes that describe it, or refuse it."""
    packed = {name: tensor for name, tensor in stored.items() if tensor.data_type in TYPES}

    def refuse(names: Iterable[str]) -> None:
        _refuse(packed[name] for name in names if name in packed)

    refuse(outputs)
    for node in nodes:
        _refuse(value for value in node.attributes.values() if isinstance(value, TensorProto))
        refuse(name for graph in node.subgraphs for name in graph.outputs)
        positions = _READERS.get(node.operator, ()) if node.inputs else ()
        if not (positions and (data := packed.get(node.inputs[0]))):
            refuse(node.inputs)
            continue
        refuse(name for position, name in enumerate(node.inputs) if position not in positions)
        for name in filter(None, node.inputs[positions[1] :]):
            if name not in packed or packed[name].data_type != data.data_type:
                raise DtypeError(f"{quoted(data.name)} and its zero points differ in type")
        if not data.dims:
            raise ShapeError(f"{quoted(data.name)} has no axis, which a packed tensor needs")
        node.attributes.update(  # type: ignore[attr-defined]
            packed_length=data.dims[-1], packed_signed=data.data_type == TensorProto.INT4
        )


def _refuse(tensors: Iterable[TensorProto]) -> None:
    for tensor in tensors:
        if tensor.data_type in TYPES:
            raise DtypeError(
                f"{quoted(tensor.name)} has the type {TYPES[tensor.data_type]}, which is supported "
                f"only as the stored data and zero points of {' and '.join(_READERS)}"
            )


def _repacked(data: np.ndarray, length: int, new_length: int, meter: Meter) -> np.ndarray:
    """Pack codes that are in rows of one length into rows of another."""
    with meter.taking(_REPACKING_COPIES * data.nbytes):
        rows = np.stack([data & 15, data >> 4], -1).reshape(-1, length + length % 2)
        codes = rows[:, :length].reshape(-1, new_length)
        result = codes[:, ::2].copy()
        result[:, : new_length // 2] |= codes[:, 1::2] << 4
    meter.take(result.nbytes)
    return result
