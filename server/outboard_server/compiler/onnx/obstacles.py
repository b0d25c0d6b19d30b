"""Finds why a model cannot switch to training, or to inference: its export has lost something."""

import re
from collections.abc import Iterator

import onnx

from outboard_protocol.errors import quoted
from outboard_server.compiler.onnx.gradient_notes import GradientNotes
from outboard_server.compiler.onnx.lost_parameters import lost_parameters
from outboard_server.compiler.onnx.modes import was_exported_in_training
from outboard_server.compiler.onnx.pytorch import (
    ExportRecord,
    TorchCall,
    all_calls,
    graphs_in,
    is_anonymous,
    is_result_of,
)

_EXPORT_FOR_TRAINING = (
    "export the module after .train(), with optimize=False or, for the older exporter, with "
    "training=TrainingMode.TRAINING and do_constant_folding=False; or leave out training="
)
_LAYER_NUMBER = re.compile(r"(?<=[/.])\d{1,6}(?=/)")  # as in "/net/net.2/Gemm"
_DROPOUT = re.compile(r"drop|stochastic_?depth", re.I)
_BATCH_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def obstacle_to_training(graph: onnx.GraphProto, record: ExportRecord, notes: GradientNotes) -> str:
    """Return why the model cannot be switched to training, or "" if the file shows no reason."""
    for buffer in record.mutated_buffers:
        if not buffer.endswith(_BATCH_NORM_BUFFERS):
            return (
                f"in training the module updates {quoted(buffer)}, and the exporter has left that "
                "out; leave out training= to keep the buffer as it is"
            )
    if obstacle := _instance_norm_obstacle(graph, record, modes=("True", "False")):
        return obstacle
    lost = next(_losses(graph, record, notes), None)
    return f"{lost}; {_EXPORT_FOR_TRAINING}" if lost else ""


def obstacle_to_inference(graph: onnx.GraphProto, record: ExportRecord) -> str:
    for call in all_calls(graph):
        if call.has("RandomUniformLike", "Bernoulli") and _DROPOUT.search(call.context):
            return (
                f"the dropout in {_place(call)} was exported as plain arithmetic on random "
                "numbers, which has no switch; for inference, export the module after .eval()"
            )
    return _instance_norm_obstacle(graph, record, modes=("True",))


def _instance_norm_obstacle(
    graph: onnx.GraphProto, record: ExportRecord, modes: tuple[str, ...]
) -> str:
    """Describe any instance norm that tracks statistics and has a training flag in `modes`."""
    for call in all_calls(graph):
        is_tracking = call.operator == "instance_norm" and record.state_called(call.argument(3))
        if is_tracking and call.argument(5) in modes:
            return (
                f"the instance norm in {_place(call)} tracks running statistics, and the exporter "
                "has kept only one of its two modes; export it with dynamo=False, "
                "training=TrainingMode.TRAINING and do_constant_folding=False, which keeps both"
            )
    return ""


def _losses(graph: onnx.GraphProto, record: ExportRecord, notes: GradientNotes) -> Iterator[str]:
    calls = all_calls(graph)
    nodes = [node for inner in graphs_in(graph) for node in inner.node]
    for call in calls:
        if "batch_norm" in call.operator and not call.has("BatchNormalization"):
            yield f"the exporter has folded the batch norm in {_place(call)} into another layer"
        if _has_attention_dropout(call) and not call.has("Dropout"):
            yield f"the exporter has removed the dropout of the attention in {_place(call)}"
    for node in nodes:
        if (
            node.op_type == "Conv"
            and len(node.input) == 3
            and all(map(is_anonymous, node.input[1:]))
        ):
            yield f"the exporter has folded a batch norm into the convolution {quoted(node.name)}"
    for name in notes.unplaced:
        yield f"the exporter has merged a detach() into {quoted(name)}"
    yield from lost_parameters(graph, calls, record)
    if was_exported_in_training(graph):
        return

    # After .eval(), a dropout is exported as a clone, without its rate.
    for call in calls:
        if call.operator == "clone" and _DROPOUT.search(call.context):
            yield f"the exporter has removed the dropout in {_place(call)}"
    named = {name for call in calls for name in call.tensors}.union(record.outputs)
    if any(is_result_of("clone", name) for name in named - {call.name for call in calls}):
        yield "the exporter has removed a layer that does nothing in inference, such as dropout"
    has_switch = any(node.op_type in ("Dropout", "BatchNormalization") for node in nodes)
    if record.is_of_older_exporter and not has_switch:
        # This exporter removes a dropout without a note, so there is only indirect evidence.
        if any(is_anonymous(tensor.name) for tensor in graph.initializer):
            yield "it was simplified for inference, which removes any dropout"
        for layer in _skipped_layers(nodes):
            yield f"the exporter has removed the layer {quoted(layer)}, which may be a dropout"


def _skipped_layers(nodes: list[onnx.NodeProto]) -> list[str]:
    """Return the layers that are missing from the numbering of a Sequential in the nodes' names."""
    layers = {
        (node.name[: found.start()], int(found[0]))
        for node in nodes
        for found in _LAYER_NUMBER.finditer(node.name)
    }
    before = {(path, number - 1) for path, number in layers if number}
    return [f"{path.rpartition('/')[2]}{number}" for path, number in sorted(before - layers)]


def _has_attention_dropout(call: TorchCall) -> bool:
    is_attention = call.operator == "scaled_dot_product_attention"
    return is_attention and call.argument(4) not in ("", "0", "0.0")


def _place(call: TorchCall) -> str:
    return quoted(call.module or call.name)
