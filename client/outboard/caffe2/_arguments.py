"""Converts between Python's values and Caffe2's Argument and TensorProto messages."""

import contextlib
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from outboard.caffe2._blobs import Blob
from outboard.caffe2.caffe2_pb2 import Argument, NetDef, OperatorDef, TensorProto
from outboard_protocol.errors import DtypeError, InvalidArgumentError, ShapeError, quoted

# Each of Caffe2's data types has a dtype, and a field of TensorProto that holds its elements.
_DATA_TYPES: dict[int, tuple[np.dtype, str]] = {
    TensorProto.FLOAT: (np.dtype(np.float32), "float_data"),
    TensorProto.DOUBLE: (np.dtype(np.float64), "double_data"),
    TensorProto.FLOAT16: (np.dtype(np.float16), "int32_data"),
    TensorProto.BOOL: (np.dtype(np.bool_), "int32_data"),
    TensorProto.INT8: (np.dtype(np.int8), "int32_data"),
    TensorProto.INT16: (np.dtype(np.int16), "int32_data"),
    TensorProto.INT32: (np.dtype(np.int32), "int32_data"),
    TensorProto.INT64: (np.dtype(np.int64), "int64_data"),
    TensorProto.UINT8: (np.dtype(np.uint8), "int32_data"),
    TensorProto.UINT16: (np.dtype(np.uint16), "int32_data"),
}
_CODES = {dtype: code for code, (dtype, _) in _DATA_TYPES.items()}

# Each kind of value has two fields in an Argument: for one value, and for a list of them.
_KINDS: list[tuple[Any, str, str]] = [
    (numbers.Integral | np.bool_, "i", "ints"),
    (numbers.Real, "f", "floats"),
    (Blob, "s", "strings"),
    (NetDef, "n", "nets"),
    (TensorProto, "t", "tensors"),
]


def numpy_dtype(data_type: int) -> np.dtype:
    if data_type not in _DATA_TYPES:
        raise DtypeError(f"Caffe2's data type {data_type} is not one of numbers or booleans")
    return _DATA_TYPES[data_type][0]


def data_type_of(dtype: np.dtype) -> Any:
    if dtype not in _CODES:
        raise DtypeError(f"Caffe2 has no data type for {dtype}")
    return _CODES[dtype]


def NumpyArrayToCaffe2Tensor(arr: np.ndarray, name: str | None = None) -> TensorProto:
    """Return an array's dtype, shape and elements as a TensorProto."""
    data_type = data_type_of(arr.dtype)
    tensor = TensorProto(dims=arr.shape, data_type=data_type, name=name)
    stored = arr.view(np.uint16) if arr.dtype == np.float16 else arr
    elements = stored if stored.dtype.kind == "f" else stored.astype(np.int64)
    getattr(tensor, _DATA_TYPES[data_type][1]).extend(elements.reshape(-1).tolist())
    return tensor


def Caffe2TensorToNumpyArray(tensor: TensorProto) -> np.ndarray:
    """Return the array that a TensorProto holds."""
    dtype = numpy_dtype(tensor.data_type)
    elements = np.array(getattr(tensor, _DATA_TYPES[tensor.data_type][1]))
    array = elements.astype(np.uint16 if dtype == np.float16 else dtype).view(dtype)
    try:
        return array.reshape(tuple(tensor.dims))
    except ValueError:
        shape = list(tensor.dims)
        raise ShapeError(f"a TensorProto of shape {shape} holds {array.size} elements") from None


def MakeArgument(key: str, value: Any) -> Argument:
    """Make an Argument of a number, a string, a NetDef, a TensorProto, or a list of one kind."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":  # a fast path, for weights
        field, dtype = ("floats", np.float32) if value.dtype.kind == "f" else ("ints", np.int64)
        return Argument(name=key, **{field: value.astype(dtype).reshape(-1).tolist()})
    is_list = isinstance(value, Iterable) and not isinstance(value, Blob)
    items = list(value) if is_list else [value]
    for kind, single, repeated in _KINDS:
        if all(isinstance(item, kind) for item in items):
            plain = [_plain(item) for item in items]
            fields: dict[str, Any] = {repeated: plain} if is_list else {single: plain[0]}
            with contextlib.suppress(ValueError):  # An integer may have more than 64 bits.
                return Argument(name=key, **fields)
            break
    raise InvalidArgumentError(f"the argument {quoted(key)} cannot be {value!r:.80}")


def _plain(item: Any) -> Any:
    if isinstance(item, numbers.Integral | np.bool_):
        return int(item)
    if isinstance(item, Blob) and not isinstance(item, bytes):
        return str(item).encode()
    return item


def argument_value(argument: Argument) -> Any:
    """Return an Argument's number, string, NetDef or array, or a tuple of one kind."""
    try:
        for _, single, repeated in _KINDS:
            if argument.HasField(single):
                return _decoded(getattr(argument, single))
            if items := getattr(argument, repeated):
                return tuple(map(_decoded, items))
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"the argument {quoted(argument.name)} is not text") from None
    return ()


def _decoded(item: Any) -> Any:
    if isinstance(item, TensorProto):
        return Caffe2TensorToNumpyArray(item)
    return item.decode() if isinstance(item, bytes) else item


def arguments_of(op: OperatorDef) -> dict[str, Any]:
    """Return an operator's arguments by name. A GivenTensor*Fill's `values` become an array."""
    is_given = op.type.startswith("GivenTensor")
    arguments = {
        arg.name: _given_values(arg) if is_given and arg.name == "values" else argument_value(arg)
        for arg in op.arg
    }
    if len(arguments) < len(op.arg):
        raise InvalidArgumentError("two arguments have the same name")
    return arguments


def _given_values(argument: Argument) -> np.ndarray:
    values = np.ravel(argument.floats or argument.ints or argument_value(argument))
    if values.dtype.kind not in "biuf":
        raise DtypeError("the values must be numbers: Outboard has no tensors of strings")
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
