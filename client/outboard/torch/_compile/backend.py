"""Tells Dynamo of the back end, and of the device's tensors."""

import gc
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import register_backend, trace_rules
from torch._dynamo.variables import builder
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from outboard.torch._compile.graphs import CompiledGraph
from outboard.torch._lazy import lines
from outboard.torch._tensors.tensor import NAME, RemoteTensor
from outboard_protocol.errors import UnsupportedError

_inductor = torch._TorchCompileInductorWrapper.__call__
_infer_subclass_type = builder.infer_subclass_type


def register() -> None:
    register_backend(_compile, NAME)
    torch._TorchCompileInductorWrapper.__call__ = _compile_by_default
    _treat_tensors_as_plain()
    _keep_out_of_our_code()


def _compile(graph: GraphModule, inputs: Any, **_: Any) -> Callable[..., Any]:
    """Inductor's `mode` and `options` are ignored, since the server plans each graph itself."""
    tensors = _tensors_of(graph)
    if any(x.device.type == NAME for x in tensors):
        return CompiledGraph(graph)
    if any(x.ndim and x.is_floating_point() for x in tensors):
        return _refuse
    if any(x.ndim for x in tensors):  # A model on the device may keep its lengths on the CPU.
        message = f"at {lines.current()}: a compiled graph of CPU tensors stays on this machine"
        warnings.warn(message, stacklevel=1)
    return graph.forward


def _compile_by_default(wrapper: Any, graph: GraphModule, inputs: Any, **options: Any) -> Any:
    """Take the device's graphs from Inductor, which has no code for it."""
    if any(x.device.type == NAME for x in _tensors_of(graph)):
        return CompiledGraph(graph)
    return _inductor(wrapper, graph, inputs, **options)


def _tensors_of(graph: GraphModule) -> list[torch.Tensor]:
    examples = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    return [x for x in examples if isinstance(x, torch.Tensor)]


def _refuse(*_: Any) -> None:
    raise UnsupportedError(
        f"at {lines.current()}: the back end '{NAME}' got no tensor that is on its device; move "
        f"the model and its inputs with .to('{NAME}'), or keep code on this machine with "
        "torch.compiler.disable"
    )


def _treat_tensors_as_plain() -> None:
    """Have Dynamo make an ordinary fake tensor of each of ours, as it does of one on CUDA."""
    for traces_numpy in (False, True):
        wrappers = builder.VariableBuilder._type_dispatch_impl(traces_numpy)
        wrappers[RemoteTensor] = wrappers[torch.Tensor]
    builder.infer_subclass_type = lambda x: (
        None if type(x) is RemoteTensor else _infer_subclass_type(x)
    )
    # Otherwise `torch.tensor` would make a real tensor on the device while Dynamo traces it.
    FakeTensorMode.avoid_device_init = True


def _keep_out_of_our_code() -> None:
    """Have Dynamo trace none of our functions, nor what they call, such as decompositions.

    Between graphs it would take them for the program's. `torch.compiler.disable` would slow every
    operator, whereas a mark on the code costs nothing.
    """
    trace_rules.add("outboard")
    skip, folder = eval_frame._FrameAction.SKIP, str(Path(__file__).parents[1])
    for x in gc.get_objects():
        if type(x) is FunctionType and x.__code__.co_filename.startswith(folder):
            callees = eval_frame._FrameAction.DEFAULT if hasattr(x, "calls_the_program") else skip
            strategy = eval_frame._FrameExecStrategy(skip, callees)
            eval_frame.set_code_exec_strategy(x.__code__, strategy)
