"""Solves `Gemm` problems with cuBLAS, through nvmath: CuPy refuses to during stream capture."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublas

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.driver import Engine, Memory
from outboard_kernels.cuda.plan import Gemm
from outboard_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, computed_in

_WORKSPACE_BYTES = 32 << 20  # NVIDIA advises this for Hopper; other cards need less.
_TYPES = {
    FLOAT16: CudaDataType.CUDA_R_16F,
    BFLOAT16: CudaDataType.CUDA_R_16BF,
    FLOAT32: CudaDataType.CUDA_R_32F,
    FLOAT64: CudaDataType.CUDA_R_64F,
}


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except cublas.cuBLASError as error:
        kind = MemoryError if error.status == cublas.Status.ALLOC_FAILED else DeviceFailed
        raise kind(f"cuBLAS: {error}") from error


class Cublas:
    @_translated_errors()
    def __init__(self, stream: int, allocate: Callable[[int], Memory]) -> None:
        self._handle = cublas.create()
        self._workspace = allocate(_WORKSPACE_BYTES)
        self._one_and_zero = {dtype: np.array([1, 0], dtype) for dtype in (FLOAT32, FLOAT64)}
        cublas.set_stream(self._handle, stream)  # This comes first, since it resets the workspace.
        cublas.set_workspace(self._handle, self._workspace.ptr, _WORKSPACE_BYTES)
        cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)

    def engines(self, gemm: Gemm) -> Iterator[Engine]:
        """Yield the only engine. cuBLAS picks a kernel at the launch, and has its own workspace."""
        yield Engine(0, lambda addresses, _: self._launch(gemm, addresses))

    @_translated_errors()
    def _launch(self, gemm: Gemm, addresses: Sequence[int]) -> None:
        a, b, c = addresses
        element = _TYPES[gemm.dtype]
        scalars = self._one_and_zero[computed_in(gemm.dtype)]
        one, zero = scalars.ctypes.data, scalars.ctypes.data + scalars.itemsize
        if gemm.dtype == FLOAT64:
            compute = cublas.ComputeType.COMPUTE_64F
        elif gemm.dtype == FLOAT32 and gemm.tf32:
            compute = cublas.ComputeType.COMPUTE_32F_FAST_TF32
        else:
            compute = cublas.ComputeType.COMPUTE_32F
        # fmt: off
        cublas.gemm_strided_batched_ex(
            self._handle, int(gemm.a.transposed), int(gemm.b.transposed), gemm.m, gemm.n, gemm.k,
            one, a, element, gemm.a.leading_dimension, gemm.a.batch_stride,
            b, element, gemm.b.leading_dimension, gemm.b.batch_stride,
            zero, c, _TYPES[gemm.result_dtype], gemm.m, gemm.m * gemm.n,
            gemm.batch, compute, cublas.GemmAlgo.DFALT,
        )
        # fmt: on
