"""NumPy's functions that compute no array: those that describe one, or write it out."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from outboard._src.numpy_api.dispatch import implements
from outboard._src.tensor import Tensor


def _run_on_host(convert: Callable[[Tensor], np.ndarray], *functions: Callable[..., Any]) -> None:
    """Let NumPy itself run these functions, with an array in place of each tensor."""

    def converted(value: Any) -> Any:
        return convert(value) if isinstance(value, Tensor) else value

    def call(function: Callable[..., Any], /, *operands: Any, **options: Any) -> Any:
        return function(*map(converted, operands), **{k: converted(v) for k, v in options.items()})

    for function in functions:
        implements(function)(functools.partial(call, function))


def _of_same_dtype(x: Tensor) -> np.ndarray:
    return np.empty(0, x.dtype)


def _of_same_shape(x: Tensor) -> np.ndarray:
    return np.broadcast_to(False, x.shape)  # A broadcast takes no memory.


def _fetched(x: Tensor) -> np.ndarray:
    return x.numpy()


implements(np.ndim)(lambda x: x.ndim)
_run_on_host(_of_same_dtype, np.can_cast, np.common_type, np.result_type)
_run_on_host(_of_same_dtype, np.iscomplexobj, np.isrealobj)
implements(np.shape)(lambda x: x.shape)
_run_on_host(_of_same_shape, np.size)
_run_on_host(_of_same_shape, np.diag_indices_from, np.tril_indices_from, np.triu_indices_from)
_run_on_host(_fetched, np.array2string, np.array_repr, np.array_str)
_run_on_host(_fetched, np.save, np.savetxt, np.savez, np.savez_compressed)
