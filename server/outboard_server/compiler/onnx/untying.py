"""Separates weights that an exporter merged because they were equal, as new layers' zeros are.

Fine-tuning must be able to move them apart, so each gets its own initializer again.
"""

import re
from collections import Counter
from collections.abc import Iterator

import onnx

from outboard_server.compiler.graph.footprint import measure_footprint
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.onnx.modes import was_exported_in_training
from outboard_server.compiler.onnx.ordering import names_read
from outboard_server.compiler.onnx.parameters import WEIGHT_INPUTS
from outboard_server.compiler.onnx.pytorch import ExportRecord, TorchCall, calls_in, is_anonymous
from outboard_server.compiler.onnx.tensors import EMBEDDING_COPIES, spec_of

_MAX_MERGED_ELEMENTS = 1024  # PyTorch merges no larger ones, so those are tied on purpose.
_ALIAS_NAME = re.compile(r"Identity_\d+")
_REPEATED_CALL = re.compile(r"_\d+(?=/)")  # The second call of "/fc/" is named "/fc_1/".
_STATISTICS = (3, 4)  # their positions among the inputs of BatchNormalization


def untie(graph: onnx.GraphProto, record: ExportRecord, meter: Meter) -> None:
    _replace_aliases(graph, record, meter)
    _restore_from_record(graph, record, meter)
    _separate_statistics(graph, meter)


def _readers(graph: onnx.GraphProto) -> Counter[str]:
    return Counter(name for node in graph.node for name in names_read(node))


def _shared(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    readers = _readers(graph)
    return {tensor.name: tensor for tensor in graph.initializer if readers[tensor.name] > 1}


def _names(graph: onnx.GraphProto) -> set[str]:
    names = {name for node in graph.node for name in node.output}
    names.update(value.name for value in graph.input)
    return names | {tensor.name for tensor in graph.initializer}


def _replace_aliases(graph: onnx.GraphProto, record: ExportRecord, meter: Meter) -> None:
    """Restore the weights that PyTorch's older exporter has replaced with Identity nodes.

    In training it drops only those that are tied, and otherwise all that are equal.
    """
    if was_exported_in_training(graph):
        return
    shared = _shared(graph)
    layers = {
        name: _REPEATED_CALL.sub("", node.name)
        for node in graph.node
        if node.op_type != "Identity"
        for name in node.input
    }
    owners = {(name, layers.get(name)): name for name in shared}
    for position, node in reversed(list(enumerate(graph.node))):
        form = node.domain, node.op_type, len(node.input), len(node.output)
        if form != ("", "Identity", 1, 1) or node.input[0] not in shared:
            continue
        if not (record.is_of_older_exporter or _ALIAS_NAME.fullmatch(node.name)):
            continue
        (original,), (alias,) = node.input, node.output
        # A layer has an anonymous weight for each time that it is called.
        is_of_layer = is_anonymous(alias) and "/" in layers.get(alias, "")
        owner = owners.setdefault((original, layers[alias]), alias) if is_of_layer else alias
        if owner == alias:
            _add_copy(graph, shared[original], alias, meter)
            del graph.node[position]
        else:
            node.input[0] = owner


def _restore_from_record(graph: onnx.GraphProto, record: ExportRecord, meter: Meter) -> None:
    """Restore the weights that the newer exporter has merged, from its notes on each node."""
    shared, taken = _shared(graph), _names(graph)
    initializers = {tensor.name for tensor in graph.initializer}
    restored = set()
    statistics: dict[tuple[str, int], str] = {}
    constants = []
    for call in calls_in(graph).values():
        for node in call.nodes:
            given = record.state_given_to(call)
            if node.op_type == "BatchNormalization" and len(node.input) == 5:
                originals = _originals_of_batch_norm(call, record, statistics)
            elif (call.operator, node.op_type, len(node.input)) == ("linear", "MatMul", 2):
                given = list(filter(None, [record.state_called(call.argument(1))]))
                originals = _original_of_transpose(node, given, record)
            else:
                originals = _originals(node, initializers, given, record)
            for position, original in list(originals):
                tensor = shared.get(node.input[position])
                if tensor is None or original in taken or not _may_be_merged(tensor, record):
                    continue
                is_absent = original == f"{call.name}:{position}"
                if is_absent:
                    _count_copy(tensor, meter)
                    constants.append(
                        onnx.helper.make_node("Constant", [], [original], value=tensor)
                    )
                elif original not in restored:
                    _add_copy(graph, tensor, original, meter)
                    if original not in given:
                        record.note_ingredients(graph, original, given)
                restored.add(original)
                node.input[position] = original
    for constant in constants:
        graph.node.insert(0, constant)


def _originals_of_batch_norm(
    call: TorchCall, record: ExportRecord, statistics: dict[tuple[str, int], str]
) -> Iterator[tuple[int, str]]:
    """Yield each input's name in PyTorch. `statistics` keeps names for a layer's second call."""
    for position in range(1, 5):
        state = record.state_called(call.argument(position))
        if position in _STATISTICS and state:
            statistics[call.module, position] = state
        if original := state or statistics.get((call.module, position)):
            yield position, original
        elif call.argument(position) == "None":  # The layer has no scale or bias.
            yield position, f"{call.name}:{position}"


def _original_of_transpose(
    node: onnx.NodeProto, weights: list[str], record: ExportRecord
) -> Iterator[tuple[int, str]]:
    """Yield a name of its own for the transposed weight that a linear layer's MatMul takes."""
    yield from ((1, f"{w}:1") for w in weights if w not in record.ingredients(node.input[1]))


def _originals(
    node: onnx.NodeProto, initializers: set[str], given: list[str], record: ExportRecord
) -> Iterator[tuple[int, str]]:
    """Yield the name in PyTorch of each stored input that stands in for another tensor."""
    unclaimed, unmatched = list(given), []
    for position, name in enumerate(node.input):
        if own := [state for state in record.state_behind(name) if state in unclaimed]:
            unclaimed = [state for state in unclaimed if state not in own]
        elif name in initializers:
            unmatched.append(position)
    if len(unmatched) == len(unclaimed):
        yield from zip(unmatched, unclaimed, strict=True)
    elif given and node.op_type in ("Mul", "Add"):  # One layer became several nodes.
        scale_or_bias = given[0 if node.op_type == "Mul" else -1]
        yield from ((position, scale_or_bias) for position in unmatched)
    elif given:  # Several layers were fused.
        weights = WEIGHT_INPUTS.get(node.op_type, ())
        yield from ((i, f"{given[0]}:{i}") for i in unmatched if i in weights)


def _separate_statistics(graph: onnx.GraphProto, meter: Meter) -> None:
    """Copy each running statistic that also serves as something else, since training moves it."""
    shared, readers, taken = _shared(graph), _readers(graph), _names(graph)
    layers: dict[tuple[str, ...], list[onnx.NodeProto]] = {}
    for node in graph.node:
        if node.op_type == "BatchNormalization" and len(node.input) == 5:
            layers.setdefault(tuple(node.input[1:]), []).append(node)
    copied = Counter(name for n in graph.node if n.op_type == "Identity" for name in n.input)
    for uses in layers.values():
        for position in _STATISTICS:
            name = copy = uses[0].input[position]
            if name not in shared or readers[name] - copied[name] <= len(uses):
                continue
            while copy in taken:
                copy += f"#{len(taken)}"
            taken.add(copy)
            _add_copy(graph, shared[name], copy, meter)
            readers[name] -= len(uses)
            for node in uses:
                node.input[position] = copy


def _may_be_merged(tensor: onnx.TensorProto, record: ExportRecord) -> bool:
    dtype, _ = spec = spec_of(tensor)
    is_small = spec.nbytes <= _MAX_MERGED_ELEMENTS * dtype.itemsize
    return is_small and "float" in dtype.name and not record.is_literal(tensor.name)


def _count_copy(tensor: onnx.TensorProto, meter: Meter) -> None:
    """Meter a copy of a tensor and its notes, since a file can ask for any number of copies."""
    serialized = tensor.SerializeToString()
    measure_footprint(serialized, onnx.TensorProto, meter)
    meter.take(EMBEDDING_COPIES * len(serialized))


def _add_copy(graph: onnx.GraphProto, tensor: onnx.TensorProto, name: str, meter: Meter) -> None:
    _count_copy(tensor, meter)
    copy = graph.initializer.add()
    copy.CopyFrom(tensor)
    copy.name = name
