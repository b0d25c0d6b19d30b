"""Reads arrays from KServe's requests, and writes them into its answers."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from outboard_protocol import limits, wire
from outboard_protocol.errors import DtypeError, Error, InvalidArgumentError, LimitError, quoted
from outboard_protocol.framing import field_header
from outboard_protocol.kserve import inference_pb2 as pb
from outboard_server.compiler.graph.footprint import fields_in, measure_footprint
from outboard_server.compiler.graph.origins import locate
from outboard_server.execution.scheduling.callers import current_caller

_Input = pb.ModelInferRequest.InferInputTensor

# Each datatype's dtype, and the field of its typed contents.
_DATATYPES = {
    "BOOL": (np.dtype(bool), "bool_contents"),
    **{f"INT{n}": (np.dtype(f"int{n}"), "int_contents") for n in (8, 16, 32)},
    **{f"UINT{n}": (np.dtype(f"uint{n}"), "uint_contents") for n in (8, 16, 32)},
    "INT64": (np.dtype(np.int64), "int64_contents"),
    "UINT64": (np.dtype(np.uint64), "uint64_contents"),
    "FP16": (np.dtype(np.float16), ""),
    "BF16": (np.dtype(wire.bfloat16), ""),
    "FP32": (np.dtype(np.float32), "fp32_contents"),
    "FP64": (np.dtype(np.float64), "fp64_contents"),
}
DATATYPE_OF = {dtype: name for name, (dtype, _) in _DATATYPES.items()}
DATATYPE_OF[np.dtype(object)] = "BYTES"  # Only a function's constant result can be text.

# These belong to extensions that change what a request means. Any other parameter is only a hint.
_EXTENSIONS = "shared_memory_", "sequence_", "classification"
_READING = "reading the request"


class Request(NamedTuple):
    """A ModelInferRequest, with the data of its inputs taken out."""

    header: pb.ModelInferRequest
    inputs: dict[str, np.ndarray]


def read(serialized: bytes) -> Request:
    """Parse and check a request. The caller pays for it, and for its arrays, from then on."""
    caller = current_caller.get()
    meter = caller.meter(_READING)
    meter.take(len(serialized))
    # Protobuf would copy the raw contents twice, so it gets only the bytes between them.
    view, position, between, raw = memoryview(serialized), 0, [], []
    for number, begin, start, end in fields_in(serialized, 0, len(serialized)):
        meter.yield_point()
        if number == pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER and start >= 0:
            between.append(view[position:begin])
            raw.append(view[start : (position := end)])
            limits.check_feed_count(len(raw))
    rest = b"".join([*between, view[position:]])
    measure_footprint(rest, pb.ModelInferRequest, meter)
    try:
        header = pb.ModelInferRequest.FromString(rest)
    except DecodeError as cause:
        raise InvalidArgumentError(f"the request is malformed: {cause}") from None
    limits.check_feed_count(max(len(header.inputs), len(header.outputs)))
    _refuse_extensions(header)
    if raw and len(raw) != len(header.inputs):
        raise InvalidArgumentError(
            f"the request has {len(header.inputs)} inputs, but {len(raw)} raw_input_contents"
        )
    inputs = {}
    for index, tensor in enumerate(header.inputs):
        try:
            if tensor.name in inputs:
                raise InvalidArgumentError("it is given twice")
            spec = _spec(tensor)
            array = _from_raw(tensor, spec, raw[index]) if raw else _from_typed(tensor, spec)
        except Error as error:
            raise locate(error, f"the input {quoted(tensor.name)}") from None
        meter.take(array.nbytes if array.flags.owndata else 0)
        inputs[tensor.name] = array.reshape(spec.shape)
    return Request(header, inputs)


def write(header: pb.ModelInferResponse, outputs: Mapping[str, np.ndarray]) -> bytes:
    """Serialize an answer, with one copy of each output. The caller pays for it."""
    described = pb.ModelInferResponse(outputs=[
        {"name": name, "datatype": DATATYPE_OF[array.dtype], "shape": array.shape}
        for name, array in outputs.items()
    ])  # fmt: skip
    parts: list[bytes | memoryview] = [header.SerializeToString(), described.SerializeToString()]
    arrays = [_joined(array) if array.dtype == object else array for array in outputs.values()]
    nbytes = sum(map(len, parts)) + sum(array.nbytes + 8 for array in arrays)
    if nbytes >= 2**31:
        raise LimitError(f"an answer of {nbytes:,} bytes is past gRPC's limit of 2 GiB")
    current_caller.get().charge(nbytes, "the answer")
    for array in arrays:
        parts.append(field_header(header.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, array.nbytes))
        parts.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return b"".join(parts)


def _joined(texts: np.ndarray) -> np.ndarray:
    """Return the raw contents of BYTES, in which each element follows its length."""
    pieces = (len(text).to_bytes(4, "little") + text for text in texts.ravel().tolist())
    return np.frombuffer(b"".join(pieces), np.uint8)


def _refuse_extensions(header: pb.ModelInferRequest) -> None:
    parts: Sequence = [header, *header.inputs, *header.outputs]
    for name in (name for part in parts for name in part.parameters):
        if name.startswith(_EXTENSIONS):
            raise InvalidArgumentError(f"this server does not support the parameter {quoted(name)}")


def _spec(tensor: _Input) -> wire.TensorSpec:
    if tensor.datatype not in _DATATYPES:
        raise DtypeError(
            f"the datatype {quoted(tensor.datatype)} is not one of {', '.join(_DATATYPES)}"
        )
    wire.check_shape(tensor.shape)
    return wire.TensorSpec(_DATATYPES[tensor.datatype][0], tuple(tensor.shape))


def _from_raw(tensor: _Input, spec: wire.TensorSpec, data: memoryview) -> np.ndarray:
    if tensor.contents.ListFields():
        raise InvalidArgumentError("it cannot have contents in a request with raw_input_contents")
    if len(data) != spec.nbytes:
        raise InvalidArgumentError(
            f"{tensor.datatype}{tensor.shape} takes {spec.nbytes:,} bytes, and got {len(data):,}"
        )
    if spec.dtype == bool:  # Any byte but 0 is true, and kernels need 1.
        return np.frombuffer(data, np.uint8) != 0
    array = np.frombuffer(data, spec.dtype)
    return array if array.flags.aligned else array.copy()


def _from_typed(tensor: _Input, spec: wire.TensorSpec) -> np.ndarray:
    field, count = _DATATYPES[tensor.datatype][1], math.prod(spec.shape)
    given = {descriptor.name: values for descriptor, values in tensor.contents.ListFields()}
    values = given.pop(field, ())
    if given or (count and not field):
        place = field or "raw_input_contents"
        raise InvalidArgumentError(f"the values of {tensor.datatype} belong in {place}")
    if len(values) != count:
        raise InvalidArgumentError(
            f"{tensor.datatype}{tensor.shape} takes {count:,} values, and got {len(values):,}"
        )
    try:
        return np.fromiter(values, spec.dtype, count)
    except OverflowError:
        raise InvalidArgumentError(f"a value is out of range for {tensor.datatype}") from None
