"""Reads an ONNX file's bytes, and says what they are instead if they are not a model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from outboard_protocol.errors import DtypeError, InvalidArgumentError, quoted
from outboard_protocol.v1.models_pb2 import ModelDescription
from outboard_server.compiler.graph.footprint import measure_footprint
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.onnx.tensors import dtype_of
from outboard_server.compiler.onnx.weights import Weights, without_weights

_PYTORCH = "it looks like a PyTorch checkpoint or another archive; export it with torch.onnx.export"
_WEB_PAGE = "it is a web page; download the file that it links to"
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer; get the file itself with `git lfs pull`",
    **dict.fromkeys([b"<!DOCTYPE", b"<!doctype", b"<html"], _WEB_PAGE),
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"PK\x03\x04": _PYTORCH,
    **{bytes([0x80, pickle_protocol]): _PYTORCH for pickle_protocol in range(2, 6)},
}

# These estimate an import's tables about each part of the file, and the file's later encoding.
_BYTES_PER_MESSAGE, _BYTES_PER_STRING, _COPIES = 500, 50, 3
# An exporter's notes are split into words at these characters.
_SEPARATORS, _BYTES_PER_WORD = "%,'\n", 64


def parse(file: np.ndarray, meter: Meter) -> tuple[onnx.ModelProto, Weights]:
    """Return the model, whose large tensors hold keys for data, and the data of each key."""
    serialized, weights = without_weights(file, meter)
    footprint = measure_footprint(serialized, onnx.ModelProto, meter)
    meter.take(
        _BYTES_PER_MESSAGE * footprint.messages
        + _BYTES_PER_STRING * footprint.strings
        + _COPIES * footprint.string_bytes
    )
    model = onnx.ModelProto()
    try:
        model.ParseFromString(serialized)
    except DecodeError:
        model.Clear()
    # Exporters write the opsets last, so a file that is cut between two fields lacks them.
    if not (model.graph.output and model.opset_import):
        raise InvalidArgumentError(f"the file is not an ONNX model: {_diagnose(file)}")
    for text in _texts(model, meter):
        if isinstance(text, bytes):
            raise InvalidArgumentError("the model is damaged: it has text that is not UTF-8")
        if len(text) > _BYTES_PER_WORD:
            meter.take(_BYTES_PER_WORD * sum(map(text.count, _SEPARATORS)))
    return model, weights


def _diagnose(file: np.ndarray) -> str:
    start = file[:32].tobytes()
    for signature, diagnosis in _LOOKALIKES.items():
        if start.startswith(signature):
            return diagnosis
    if start[8:10] == b'{"':
        return "it looks like safetensors, which holds only weights; feed it with ws.feed_file"
    return "it is truncated, damaged or of another format" if start else "it is empty"


def _texts(message: Message, meter: Meter) -> Iterator[Any]:
    """Yield every string field. Protobuf returns one as bytes if it cannot decode it."""
    meter.yield_point()
    for field, value in message.ListFields():
        if field.type == field.TYPE_STRING:
            yield from [value] if isinstance(value, str | bytes) else value
        elif field.type == field.TYPE_MESSAGE:
            for child in [value] if isinstance(value, Message) else value:
                yield from _texts(child, meter)


def describe_port(port: onnx.ValueInfoProto) -> ModelDescription.Port:
    kind, tensor = port.type.WhichOneof("value"), port.type.tensor_type
    if kind not in (None, "tensor_type"):
        raise DtypeError(
            f"{quoted(port.name)} is of {kind.replace('_', ' ')}, and only tensors are supported"
        )
    if tensor.elem_type:
        dtype_of(tensor.elem_type, quoted(port.name))
    described = ModelDescription.Port(
        name=port.name,
        dtype=tensor.elem_type,  # type: ignore[arg-type]
        has_shape=tensor.HasField("shape"),
    )
    for dimension in tensor.shape.dim:
        axis = described.shape.add()
        if dimension.dim_param:
            axis.name = dimension.dim_param
        elif dimension.HasField("dim_value") and dimension.dim_value >= 0:
            axis.length = dimension.dim_value
    return described
