"""cuBLAS and cuDNN, through bindings that work during stream capture, as CuPy's own do not."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib
from nvmath import CudaDataType
from nvmath.bindings import cublas

from outboard_kernels.cuda.driver import Engine, Memory
from outboard_kernels.cuda.plan import ConvolutionProblem, Gemm
from outboard_kernels.cuda.views import channels_last, dense_strides
from outboard_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, computed_in

load_nvidia_dynamic_lib("cudnn")  # from its wheel, where the front end would not look
import cudnn  # noqa: E402

logger = logging.getLogger("outboard")

_CUBLAS_WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper, and more than others need
_CUBLAS_TYPES = {
    FLOAT16: CudaDataType.CUDA_R_16F,
    BFLOAT16: CudaDataType.CUDA_R_16BF,
    FLOAT32: CudaDataType.CUDA_R_32F,
    FLOAT64: CudaDataType.CUDA_R_64F,
}
_CUDNN_TYPES = {
    FLOAT16: cudnn.data_type.HALF,
    BFLOAT16: cudnn.data_type.BFLOAT16,
    FLOAT32: cudnn.data_type.FLOAT,
}


class Cublas:
    def __init__(self, stream: int, allocate: Callable[[int], Memory]) -> None:
        self._handle = cublas.create()
        self._workspace = allocate(_CUBLAS_WORKSPACE_BYTES)
        self._one_and_zero = {dtype: np.array([1, 0], dtype) for dtype in (FLOAT32, FLOAT64)}
        cublas.set_stream(self._handle, stream)  # first: it resets the workspace
        cublas.set_workspace(self._handle, self._workspace.ptr, _CUBLAS_WORKSPACE_BYTES)
        cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)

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

    def plan(self, problem: ConvolutionProblem) -> Engine | None:
        conv, element = problem.geometry, _CUDNN_TYPES[problem.dtype]
        graph = cudnn.pygraph(
            io_data_type=element,
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=self._handle,
        )
        operation, operand_shapes, shape = {
            "conv": (graph.conv_fprop, (conv.input, conv.weight), conv.output),
            "conv_input_gradient": (graph.conv_dgrad, (conv.output, conv.weight), conv.input),
            "conv_weight_gradient": (graph.conv_wgrad, (conv.input, conv.output), conv.weight),
        }[problem.primitive]
        order = channels_last(len(shape)) if problem.channels_last else None
        operands = [
            graph.tensor(dim=list(dims), stride=list(dense_strides(dims, order)), data_type=element)
            for dims in operand_shapes
        ]
        result = operation(
            *operands,
            padding=list(conv.padding),
            stride=list(conv.strides),
            dilation=list(conv.dilations),
        )
        result.set_output(True).set_dim(list(shape)).set_stride(list(dense_strides(shape, order)))

        notes = cudnn.numerical_note
        lossy = [notes.REDUCED_PRECISION_REDUCTION]
        if problem.dtype == FLOAT32 and not problem.tf32:
            lossy += [notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS]
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes(lossy)
            graph.check_support()
            graph.build_plans()
        except cudnn.cudnnGraphNotSupportedError as refusal:
            logger.warning("using a slower kernel for %s, since cuDNN says: %s", problem, refusal)
            return None

        def launch(addresses: Sequence[int], workspace: int) -> None:
            tensors = dict(zip([*operands, result], addresses, strict=True))
            graph.execute(tensors, workspace, handle=self._handle)

        return Engine(graph.get_workspace_size(), launch)
