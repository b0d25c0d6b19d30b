"""From a problem to cuDNN's engines for it.

Convolutions can be planned without a GPU. Attention's engines are compiled at run time, and cuDNN
offers them only if it finds a driver to load them with.
"""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.cards import typical_properties
from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.plan import AttentionProblem, ConvolutionProblem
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
_FUSES_ATTENTION = 80  # from this compute capability on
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

    def engines(self, problem: ConvolutionProblem | AttentionProblem) -> Iterator[Engine]:
        if isinstance(problem, AttentionProblem) and self._capability < _FUSES_ATTENTION:
            return
        notes = cudnn.numerical_note
        lossy, slow = [notes.REDUCED_PRECISION_REDUCTION, notes.DOWN_CONVERT_INPUTS], []
        with _translated_errors():
            if isinstance(problem, AttentionProblem):
                graph, tensors = self._attention(problem)
                nbytes = 2 * sum(spec.nbytes for spec in problem.specs)  # It sums in float32.
            else:
                graph, tensors = self._convolution(problem)
                nbytes = sum(map(math.prod, problem.shapes)) * problem.dtype.itemsize
                if problem.dtype == FLOAT32 and not problem.tf32:
                    lossy.append(notes.TENSOR_CORE)
                # Compiling takes seconds, in the server's own process. Attention has no other way.
                slow.append(cudnn.behavior_note.RUNTIME_COMPILATION)
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes(lossy)
            graph.deselect_behavior_notes(slow)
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
                    name = graph.get_plan_name_at_index(index)
            except DeviceFailed as refusal:  # The engine is deselected, or does not fit.
                refusals.append(str(refusal))
                continue
            yield Engine(workspace_bytes, functools.partial(launch, index), name)
        if len(refusals) == count:
            raise DeviceFailed("; ".join(list(dict.fromkeys(refusals))[:_REASONS]))

    def _graph(self, dtype: np.dtype) -> Any:
        return cudnn.pygraph(
            io_data_type=_TYPES[dtype],
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            # Otherwise the front end asks a libcudart that only a system's CUDA toolkit provides.
            sm_version=self._capability,
            **self._device,
        )

    def _attention(self, problem: AttentionProblem) -> tuple[Any, list[Any]]:
        """Return a cuDNN graph of the one operation, and its operands and results."""
        graph, (scale, _, _, lowest, highest) = self._graph(problem.specs[0].dtype), problem.scoring
        tensors = zip(problem.names, problem.specs, problem.strides, strict=True)
        layouts = {
            name: (list(shape), list(strides), _TYPES[dtype])
            for name, (dtype, shape), strides in tensors
        }
        x = {
            name: graph.tensor(shape, strides, data_type=element)
            for name, (shape, strides, element) in layouts.items()
            if name not in problem.results
        }
        options: dict[str, object] = {"attn_scale": scale}
        if highest is not None:
            corners = cudnn.diagonal_alignment
            options["diagonal_alignment"] = corners.BOTTOM_RIGHT if highest else corners.TOP_LEFT
            options["diagonal_band_right_bound"] = 0
            if lowest is not None and lowest > -layouts["q"][0][2]:
                options["diagonal_band_left_bound"] = highest - lowest + 1
        if problem.primitive == "attention":
            results = graph.sdpa(*x.values(), generate_stats=True, **options)
        else:
            operands = (x[name] for name in ("q", "k", "v", "out", "g", "log_sums"))
            results = graph.sdpa_backward(*operands, **options)
        for name, result in zip(problem.results, results, strict=True):
            shape, strides, element = layouts[name]
            result.set_output(True).set_dim(shape).set_stride(strides).set_data_type(element)
        return graph, [*x.values(), *results]

    def _convolution(self, problem: ConvolutionProblem) -> tuple[Any, list[Any]]:
        """Return a cuDNN graph of the one operation, and its operands and result."""
        conv, element, graph = problem.geometry, _TYPES[problem.dtype], self._graph(problem.dtype)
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
