"""The tensors inside an ONNX file, and where their data is."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from outboard_protocol import wire
from outboard_protocol.errors import DtypeError, InvalidArgumentError, quoted
from outboard_server.compiler.onnx import packed

# A constant up to this size stays in the graph, where the compiler can fold it.
SMALL_BYTES = 4096
# Serializing embedded data copies it into the message, into protobuf's encoding and into the
# result.
EMBEDDING_COPIES = 3

_DATA_FIELDS = (
    "raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data",
    "external_data", "data_location",
)  # fmt: skip


class Location(NamedTuple):
    """Where a tensor's data is, if it is not in the tensor itself."""

    path: str
    offset: int
    spec: wire.TensorSpec


def tensors_in(model: onnx.ModelProto) -> Iterator[TensorProto]:
    yield from _tensors_in_graph(model.graph)
    for function in model.functions:
        yield from _tensors_in_attributes(function.attribute_proto)
        yield from _tensors_in_attributes(a for node in function.node for a in node.attribute)


def _tensors_in_graph(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    yield from _tensors_in_attributes(a for node in graph.node for a in node.attribute)


def _tensors_in_attributes(attributes: Iterable[onnx.AttributeProto]) -> Iterator[TensorProto]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors_in_graph(attribute.g)


def dtype_of(code: int, owner: str) -> np.dtype:
    try:
        return wire.decode_dtype(code)
    except DtypeError:
        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else code
        raise DtypeError(f"{owner} has the type {name}, which is not supported") from None


def spec_of(tensor: TensorProto) -> wire.TensorSpec:
    """Return the spec of a tensor's data in the file."""
    wire.check_shape(shape := tuple(tensor.dims))
    if tensor.data_type in packed.TYPES:
        return packed.spec_in_file(tensor)
    return wire.TensorSpec(dtype_of(tensor.data_type, f"the tensor {quoted(tensor.name)}"), shape)


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def location_of(tensor: TensorProto) -> Location:
    spec, entries = spec_of(tensor), {entry.key: entry.value for entry in tensor.external_data}
    offset, length = entries.get("offset", "0"), entries.get("length", str(spec.nbytes))
    if not (offset.isascii() and offset.isdigit() and len(offset) < 19):
        raise InvalidArgumentError(f"{quoted(tensor.name)} has the offset {quoted(offset)}")
    if length != str(spec.nbytes):
        raise InvalidArgumentError(
            f"{quoted(tensor.name)} takes {spec.nbytes:,} bytes, not {quoted(length)}"
        )
    return Location(entries.get("location", ""), int(offset), spec)


def embedded_data(tensor: TensorProto, raw_data: np.ndarray | None = None) -> np.ndarray:
    """Return a tensor's data. If its bytes were cut out as `raw_data`, this may view them."""
    assert not is_external(tensor), "onnx would open a file of the server's"
    spec = spec_of(tensor)
    try:
        if raw_data is None and tensor.data_type in packed.TYPES:
            raw_data = packed.embedded_bytes(tensor)
        if raw_data is None:
            array = onnx.numpy_helper.to_array(tensor).copy()
        else:
            array = raw_data.view(spec.dtype).reshape(spec.shape)
    except (ValueError, TypeError):
        raise InvalidArgumentError(
            f"the data of {quoted(tensor.name)} does not fill {spec.dtype}{list(spec.shape)}"
        ) from None
    # NumPy takes any byte but 0 for true, whereas kernels need 1.
    return np.asarray(array.view(np.uint8) != 0) if spec.dtype == np.bool_ else array


def embed(tensor: TensorProto, raw_data: bytes) -> None:
    _clear_data(tensor)
    tensor.raw_data = raw_data


def point_to(tensor: TensorProto, path: str, offset: int = 0) -> None:
    """Replace a tensor's data with a reference."""
    _clear_data(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    entries = {"location": path, "offset": offset, "length": spec_of(tensor).nbytes}
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def mark_as_blob(tensor: TensorProto, blob: str) -> None:
    """Replace a tensor's data with the name of the blob that holds it."""
    _clear_data(tensor)
    tensor.external_data.add(key="blob", value=blob)


def blob_of(tensor: TensorProto) -> str | None:
    return next((entry.value for entry in tensor.external_data if entry.key == "blob"), None)


def _clear_data(tensor: TensorProto) -> None:
    for field in _DATA_FIELDS:
        tensor.ClearField(field)
