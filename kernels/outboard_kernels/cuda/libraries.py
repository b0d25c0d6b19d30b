"""cuBLAS and cuDNN, through bindings that work during stream capture, as CuPy's own do not."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib
from nvmath import CudaDataType
from nvmath.bindings import cublas

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.driver import Engine, Memory
from outboard_kernels.cuda.plan import ConvolutionProblem, Gemm
from outboard_kernels.cuda.views import channels_last, dense_strides
from outboard_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, computed_in

load_nvidia_dynamic_lib("cudnn")  # from its wheel, where the front end would not look
import cudnn  # noqa: E402

logger = logging.getLogger("outboard")

_Arguments = ParamSpec("_Arguments")

_CUBLAS_WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper, and more than others need
_CUBLAS_TYPES = {
    FLOAT16: CudaDataType.CUDA_R_16F,
    BFLOAT16: CudaDataType.CUDA_R_16BF,
    FLOAT32: CudaDataType.CUDA_R_32F,
    FLOAT64: CudaDataType.CUDA_R_64F,
}
_CUDNN_WORKSPACE_BYTES = 64 << 20  # that an engine may take, beyond as much as its tensors
_CUDNN_OPERATIONS = {
    "conv": "conv_fprop",
    "conv_input_gradient": "conv_dgrad",
    "conv_weight_gradient": "conv_wgrad",
}
_CUDNN_TYPES = {
    FLOAT16: cudnn.data_type.HALF,
    BFLOAT16: cudnn.data_type.BFLOAT16,
    FLOAT32: cudnn.data_type.FLOAT,
}


def _reported(call: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    def in_our_terms(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        try:
            call(*args, **kwargs)
        except (cublas.cuBLASError, RuntimeError) as error:
            raise DeviceFailed(str(error)) from error

    return in_our_terms


class Cublas:
    def __init__(self, stream: int, allocate: Callable[[int], Memory]) -> None:
        self._handle = cublas.create()
        self._workspace = allocate(_CUBLAS_WORKSPACE_BYTES)
        self._one_and_zero = {dtype: np.array([1, 0], dtype) for dtype in (FLOAT32, FLOAT64)}
        cublas.set_stream(self._handle, stream)  # first: it resets the workspace
        cublas.set_workspace(self._handle, self._workspace.ptr, _CUBLAS_WORKSPACE_BYTES)
        cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)

    @_reported
    def gemm(self, gemm: Gemm, addresses: Sequence[int]) -> None:
        a, b, c = addresses
        element = _CUBLAS_TYPES[gemm.dtype]
        scalars = self._one_and_zero[computed_in(gemm.dtype)]
        one, zero = scalars.ctypes.data, scalars.ctypes.data + scalars.itemsize
        if gemm.dtype == FLOAT64:
            compute = cublas.ComputeType.COMPUTE_64F
        elif gemm.dtype == FLOAT32 and gemm.tf32:
            compute = cublas.ComputeType.COMPUTE_32F_FAST_TF32
        else:
            compute = cublas.ComputeType.COMPUTE_32F
        cublas.gemm_strided_batched_ex(
            *(self._handle, int(gemm.a.transposed), int(gemm.b.transposed), gemm.m, gemm.n, gemm.k),
            *(one, a, element, gemm.a.leading_dimension, gemm.a.batch_stride),
            *(b, element, gemm.b.leading_dimension, gemm.b.batch_stride),
            *(zero, c, element, gemm.m, gemm.m * gemm.n),
            *(gemm.batch, compute, cublas.GemmAlgo.DFALT),
        )


class Cudnn:
    def __init__(self, stream: int) -> None:
        self._handle = cudnn.create_handle()
        cudnn.set_stream(handle=self._handle, stream=stream)

    def engines(self, problem: ConvolutionProblem) -> Iterator[Engine]:
        graph, tensors = self._describe(problem)
        notes = cudnn.numerical_note
        lossy = [notes.REDUCED_PRECISION_REDUCTION]
        if problem.dtype == FLOAT32 and not problem.tf32:
            lossy += [notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS]
        nbytes = sum(map(math.prod, problem.shapes)) * problem.dtype.itemsize
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes(lossy)
            graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])  # for seconds
            graph.deselect_workspace_greater_than(_CUDNN_WORKSPACE_BYTES + nbytes)
            graph.check_support()
        except cudnn.cudnnGraphNotSupportedError as refusal:
            logger.warning("using a slower kernel for %s, since cuDNN says: %s", problem, refusal)
            return

        @_reported
        def launch(index: int, addresses: Sequence[int], workspace: int) -> None:
            pointers = dict(zip(tensors, addresses, strict=True))
            graph.execute_plan_at_index(pointers, workspace, index, handle=self._handle)

        for index in range(graph.get_execution_plan_count()):
            try:
                graph.build_plan_at_index(index)
            except (cudnn.cudnnGraphNotSupportedError, RuntimeError):  # deselected, or unfit
                continue
            workspace_bytes = graph.get_workspace_size_plan_at_index(index)
            yield Engine(workspace_bytes, functools.partial(launch, index))

    def _describe(self, problem: ConvolutionProblem) -> tuple[Any, list[Any]]:
        """A graph of the one operation, and its operands and result."""
        conv, element = problem.geometry, _CUDNN_TYPES[problem.dtype]
        graph = cudnn.pygraph(
            io_data_type=element,
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=self._handle,
        )
        order = channels_last(len(conv.input)) if problem.channels_last else None
        *operand_layouts, (shape, strides) = (
            (list(shape), list(dense_strides(shape, order))) for shape in problem.shapes
        )
        operands = [graph.tensor(*layout, data_type=element) for layout in operand_layouts]
        result = getattr(graph, _CUDNN_OPERATIONS[problem.primitive])(
            *operands,
            padding=list(conv.padding),
            stride=list(conv.strides),
            dilation=list(conv.dilations),
        )
        result.set_output(True).set_dim(shape).set_stride(strides)
        return graph, [*operands, result]
