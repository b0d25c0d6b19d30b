"""Caffe2's `TensorProto.DataType`, which arguments give by number or by name."""

import numpy as np

from outboard_protocol.errors import DtypeError, quoted

_SUPPORTED = {
    1: ("FLOAT", "float32"),
    2: ("INT32", "int32"),
    5: ("BOOL", "bool"),
    6: ("UINT8", "uint8"),
    7: ("INT8", "int8"),
    8: ("UINT16", "uint16"),
    9: ("INT16", "int16"),
    10: ("INT64", "int64"),
    12: ("FLOAT16", "float16"),
    13: ("DOUBLE", "float64"),
}
_UNSUPPORTED = {
    0: "UNDEFINED",
    3: "BYTE",
    4: "STRING",
    14: "ZERO_COLLISION_HASH",
    15: "REBATCHING_BUFFER",
}


def dtype_of(code: int | str) -> np.dtype:
    wanted = code.upper() if isinstance(code, str) else code
    for number, (name, dtype) in _SUPPORTED.items():
        if wanted in (number, name):
            return np.dtype(dtype)
    shown = quoted(code) if isinstance(code, str) else _UNSUPPORTED.get(code, code)
    names = ", ".join(name for name, _ in _SUPPORTED.values())
    raise DtypeError(f"the data type {shown} is not supported; use one of {names}")
