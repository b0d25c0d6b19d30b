"""From a convolution problem to cuDNN's engines for it. Planning them also works without a GPU."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, Self

from cuda.pathfinder import load_nvidia_dynamic_lib

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.cards import typical_properties
from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.plan import ConvolutionProblem
from outboard_kernels.cuda.views import channels_last, dense_strides
from outboard_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32

load_nvidia_dynamic_lib("cudnn")  # The front end would not look for the library in its wheel.
import cudnn  # noqa: E402

_WORKSPACE_BYTES = 64 << 20  # An engine may take this much, plus the size of its tensors.
_OPERATIONS = {
    "conv": "conv_fprop",
    "conv_input_gradient": "conv_dgrad",
    "conv_weight_gradient": "conv_wgrad",
}
_TYPES = {
    FLOAT16: cudnn.data_type.HALF,
    BFLOAT16: cudnn.data_type.BFLOAT16,
    FLOAT32: cudnn.data_type.FLOAT,
}
_REASONS = 3  # An error quotes at most this many of the engines' reasons for refusing.
_OUT_OF_MEMORY = re.compile(r"ALLOC(ATION)?_FAILED")


def version() -> str:
    return cudnn.backend_version_string()


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    """Translate the front end's three kinds of error, whose text alone has cuDNN's status."""
    try:
        yield
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        kind = MemoryError if _OUT_OF_MEMORY.search(str(error)) else DeviceFailed
        raise kind(f"cuDNN: {error}") from error


class Cudnn:
    def __init__(self, capability: int, **device: object) -> None:
        """`device` holds the front end's keyword for the GPU: a handle, or device properties."""
        self._capability = capability
        self._device = device

    @classmethod
    @_translated_errors()
    def on_stream(cls, stream: int, capability: int) -> Self:
        handle = cudnn.create_handle()
        cudnn.set_stream(handle=handle, stream=stream)
        return cls(capability, handle=handle)

    @classmethod
    @_translated_errors()
    def without_gpu(cls, capability: int) -> Self:
        """Plan for a typical card of this compute capability. The engines cannot be launched."""
        properties = cudnn.create_device_properties(typical_properties(capability))
        return cls(capability, device_property=properties)

    def engines(self, problem: ConvolutionProblem) -> Iterator[Engine]:
        notes = cudnn.numerical_note
        lossy = [notes.REDUCED_PRECISION_REDUCTION, notes.DOWN_CONVERT_INPUTS]
        if problem.dtype == FLOAT32 and not problem.tf32:
            lossy.append(notes.TENSOR_CORE)
        nbytes = sum(map(math.prod, problem.shapes)) * problem.dtype.itemsize
        with _translated_errors():
            graph, tensors = self._describe(problem)
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes(lossy)
            # Engines that compile at run time would take seconds, in the server's own process.
            graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
            graph.deselect_workspace_greater_than(_WORKSPACE_BYTES + nbytes)
            graph.check_support()
            count = graph.get_execution_plan_count()

        @_translated_errors()
        def launch(index: int, addresses: Sequence[int], workspace: int) -> None:
            pointers = dict(zip(tensors, addresses, strict=True))
            graph.execute_plan_at_index(pointers, workspace, index, **self._device)

        refusals = []
        for index in range(count):
            try:
                with _translated_errors():
                    graph.build_plan_at_index(index)
                    workspace_bytes = graph.get_workspace_size_plan_at_index(index)
            except DeviceFailed as refusal:  # The engine is deselected, or does not fit.
                refusals.append(str(refusal))
                continue
            yield Engine(workspace_bytes, functools.partial(launch, index))
        if len(refusals) == count:
            raise DeviceFailed("; ".join(list(dict.fromkeys(refusals))[:_REASONS]))

    def _describe(self, problem: ConvolutionProblem) -> tuple[Any, list[Any]]:
        """Return a cuDNN graph of the one operation, and its operands and result."""
        conv, element = problem.geometry, _TYPES[problem.dtype]
        graph = cudnn.pygraph(
            io_data_type=element,
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            # Otherwise the front end asks a libcudart that only a system's CUDA toolkit provides.
            sm_version=self._capability,
            **self._device,
        )
        order = channels_last(len(conv.input)) if problem.channels_last else None
        *operand_layouts, (shape, strides) = (
            (list(shape), list(dense_strides(shape, order))) for shape in problem.shapes
        )
        operands = [graph.tensor(*layout, data_type=element) for layout in operand_layouts]
        result = getattr(graph, _OPERATIONS[problem.primitive])(
            *operands,
            padding=list(conv.padding),
            stride=list(conv.strides),
            dilation=list(conv.dilations),
        )
        result.set_output(True).set_dim(shape).set_stride(strides)
        return graph, [*operands, result]
