"""Exporters merge weights that happen to be equal, such as the ones and zeros of new layers.

Fine-tuning must be able to move them apart, so each gets its own initializer again.
"""

from collections import Counter
from collections.abc import Iterator

import onnx

from outboard_server.models.ordering import names_read
from outboard_server.models.parameters import WEIGHT_INPUTS
from outboard_server.models.pytorch import ExportRecord
from outboard_server.models.tensors import spec_of

_MAX_MERGED_ELEMENTS = 1024  # PyTorch compares no larger ones, so those are tied on purpose


def untie(graph: onnx.GraphProto, record: ExportRecord) -> None:
    readers = Counter(name for node in graph.node for name in names_read(node))
    shared = {tensor.name: tensor for tensor in graph.initializer if readers[tensor.name] > 1}
    _replace_aliases(graph, shared)
    _restore_from_record(graph, shared, record)


def _replace_aliases(graph: onnx.GraphProto, shared: dict[str, onnx.TensorProto]) -> None:
    """PyTorch's older exporter leaves an Identity in place of each weight that it drops."""
    for position, node in reversed(list(enumerate(graph.node))):
        form = node.domain, node.op_type, len(node.input), len(node.output)
        if form == ("", "Identity", 1, 1) and node.input[0] in shared:
            _add_copy(graph, shared[node.input[0]], node.output[0])
            del graph.node[position]


def _restore_from_record(
    graph: onnx.GraphProto, shared: dict[str, onnx.TensorProto], record: ExportRecord
) -> None:
    """Its newer one leaves no trace in the graph, but notes what each node was given."""
    initializers = {tensor.name for tensor in graph.initializer}
    taken = initializers | {name for node in graph.node for name in node.output}
    taken.update(value.name for value in graph.input)
    restored = set()
    for node in graph.node:
        for position, original in _originals(node, initializers, record):
            tensor = shared.get(node.input[position])
            if tensor is None or original in taken or not _may_be_merged(tensor, record):
                continue
            if original not in restored:
                restored.add(original)
                _add_copy(graph, tensor, original)
            node.input[position] = original


def _originals(
    node: onnx.NodeProto, initializers: set[str], record: ExportRecord
) -> Iterator[tuple[int, str]]:
    """The name in PyTorch of each stored input that is not called by it."""
    given = record.state_given_to(node)
    unclaimed, strangers = list(given), []
    for position, name in enumerate(node.input):
        if name in unclaimed:
            unclaimed.remove(name)
        elif name in initializers:
            strangers.append(position)
    if len(strangers) == len(unclaimed):
        yield from zip(strangers, unclaimed, strict=True)
    elif given and node.op_type in ("Mul", "Add"):  # a layer that became several nodes
        scale_or_bias = given[0 if node.op_type == "Mul" else -1]
        yield from ((position, scale_or_bias) for position in strangers)
    elif given:  # layers that were fused
        weights = WEIGHT_INPUTS.get(node.op_type, ())
        yield from ((i, f"{given[0]}:{i}") for i in strangers if i in weights)


def _may_be_merged(tensor: onnx.TensorProto, record: ExportRecord) -> bool:
    dtype, _ = spec = spec_of(tensor)
    is_small = spec.nbytes <= _MAX_MERGED_ELEMENTS * dtype.itemsize
    return is_small and "float" in dtype.name and not record.is_literal(tensor.name)


def _add_copy(graph: onnx.GraphProto, tensor: onnx.TensorProto, name: str) -> None:
    copy = graph.initializer.add()
    copy.CopyFrom(tensor)
    copy.name = name
