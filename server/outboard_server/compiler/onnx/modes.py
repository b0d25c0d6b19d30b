"""Finds which of a file's dropouts and batch norms were in training when it was exported."""

from collections.abc import Iterator

import onnx

from outboard_server.compiler.onnx import tensors
from outboard_server.compiler.onnx.pytorch import all_calls, calls_in, graphs_in


def was_exported_in_training(graph: onnx.GraphProto) -> bool:
    """Return whether any layer was in training. After .eval(), no dropout that acts is exported."""
    calls = all_calls(graph)
    return any(call.operator == "bernoulli" for call in calls) or any(_modes(graph).values())


def frozen_layers(graph: onnx.GraphProto) -> set[str]:
    """Return the first outputs of the layers that stayed in inference while others trained."""
    if not was_exported_in_training(graph):
        return set()
    return {name for name, is_training in _modes(graph).items() if not is_training}


def _modes(graph: onnx.GraphProto) -> dict[str, bool]:
    """Map each layer's first output to whether it trains, unless an input of the model decides."""
    flags = dict(_stored_flags(graph))
    modes: dict[str, bool] = {}
    for inner in graphs_in(graph):
        for node in (node for node in inner.node if node.output):
            if node.op_type == "BatchNormalization":
                is_flagged = any(a.name == "training_mode" and a.i for a in node.attribute)
                modes[node.output[0]] = is_flagged or len(node.output) > 1
            elif node.op_type == "Dropout" and len(node.input) == 3 and node.input[2] in flags:
                modes[node.output[0]] = flags[node.input[2]]
        # PyTorch's newer exporter flags no batch norm as training, so only its notes tell.
        for call in calls_in(inner).values():
            if "batch_norm" in call.operator and "True" in call.arguments:
                outputs = (name for node in call.nodes for name in node.output)
                modes |= {name: True for name in outputs if name in modes}
    return modes


def _stored_flags(graph: onnx.GraphProto) -> Iterator[tuple[str, bool]]:
    for inner in graphs_in(graph):
        stored = {tensor.name: tensor for tensor in inner.initializer}
        for node in inner.node:
            if node.op_type == "Constant" and len(node.output) == len(node.attribute) == 1:
                stored[node.output[0]] = node.attribute[0].t
        for name, tensor in stored.items():
            if tensor.data_type == onnx.TensorProto.BOOL and not tensors.is_external(tensor):
                yield name, bool(tensors.embedded_data(tensor).any())
