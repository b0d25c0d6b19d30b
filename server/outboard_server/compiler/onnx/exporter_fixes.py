"""Fixes what PyTorch's exporters drop or get wrong, where the file shows what was meant."""

import onnx

from outboard_server.compiler.metering import Meter
from outboard_server.compiler.onnx import opsets, tensors
from outboard_server.compiler.onnx.pytorch import ExportRecord, calls_in, graphs_in

_BIAS = 2  # the bias's position in a Gemm or a convolution, and in its call
# This is a limit because a weight's shape is unchecked until its data arrives.
_MAX_WIDTH = 1 << 22


def fix_export(model: onnx.ModelProto, record: ExportRecord, meter: Meter) -> None:
    _restore_biases(model.graph, record, meter)
    if record.is_of_older_exporter and opsets.versions_of(model.opset_import).get("", 0) >= 14:
        _update_batch_norms(model.graph)


def _restore_biases(graph: onnx.GraphProto, record: ExportRecord, meter: Meter) -> None:
    """Restore the biases that the optimizer dropped for being all zeros, as new ones often are."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for call in calls_in(graph).values():
        if not (call.operator == "linear" or call.operator.startswith("conv")):
            continue
        node, bias = call.nodes[-1], record.state_called(call.argument(_BIAS))
        if not bias or len(node.input) != _BIAS or node.input[1] not in stored:
            continue
        weight = stored[node.input[1]]
        if not (width := _output_width(node, weight)):
            continue
        if bias not in stored:
            stored[bias] = graph.initializer.add(
                name=bias, data_type=weight.data_type, dims=[width]
            )
            itemsize = onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).itemsize
            meter.take(tensors.EMBEDDING_COPIES * width * itemsize)
            stored[bias].raw_data = bytes(width * itemsize)
        node.input.append(bias)


def _output_width(node: onnx.NodeProto, weight: onnx.TensorProto) -> int:
    """Return how long the node's bias must be, or 0 if it takes none or is malformed."""
    if len(weight.dims) < 2:
        return 0
    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    rows, columns = weight.dims[:2]
    widths = {
        "Gemm": rows if attributes.get("transB") else columns,
        "Conv": rows,
        "ConvTranspose": columns * attributes.get("group", 1),
    }
    width: int = widths.get(node.op_type, 0)
    return width if 0 < width <= _MAX_WIDTH else 0


def _update_batch_norms(graph: onnx.GraphProto) -> None:
    """Upgrade opset 13's batch norms, which the older exporter writes for instance norms."""
    for node in (node for inner in graphs_in(graph) for node in inner.node):
        is_flagged = any(attribute.name == "training_mode" for attribute in node.attribute)
        if node.op_type == "BatchNormalization" and len(node.output) == 5 and not is_flagged:
            del node.output[3:]
            node.attribute.append(onnx.helper.make_attribute("training_mode", 1))
