"""The element types that tensors can have."""

import ml_dtypes
import numpy as np

BOOL = np.dtype(np.bool_)
INT8 = np.dtype(np.int8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
UINT8 = np.dtype(np.uint8)
UINT16 = np.dtype(np.uint16)
UINT32 = np.dtype(np.uint32)
UINT64 = np.dtype(np.uint64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16: np.dtype = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

HALVES: frozenset[np.dtype] = frozenset({FLOAT16, BFLOAT16})
FLOATS: frozenset[np.dtype] = HALVES | {FLOAT32, FLOAT64}
INTEGERS: frozenset[np.dtype] = frozenset(
    {INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64}
)


def computed_in(dtype: np.dtype) -> np.dtype:
    """Return the dtype for arithmetic on `dtype`: 16-bit floats are only a storage format."""
    return FLOAT32 if dtype in HALVES else dtype


def lowest(dtype: np.dtype) -> float:
    if dtype in FLOATS:
        return -np.inf
    return False if dtype == BOOL else int(np.iinfo(dtype).min)


def highest(dtype: np.dtype) -> float:
    if dtype in FLOATS:
        return np.inf
    return True if dtype == BOOL else int(np.iinfo(dtype).max)


def identity(operation: str, dtype: np.dtype) -> float:
    """Return the result of reducing no elements with "add", "maximum" or "minimum"."""
    if operation == "add":
        return 0
    return lowest(dtype) if operation == "maximum" else highest(dtype)
