"""Exporters merge weights that happen to be equal, such as the ones and zeros of new layers.

Fine-tuning must be able to move them apart, so each gets its own initializer again.
"""

import re
from collections import Counter
from collections.abc import Iterator

import onnx

from outboard_server.compiler.graph.footprint import take_census
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.onnx.modes import was_exported_in_training
from outboard_server.compiler.onnx.ordering import names_read
from outboard_server.compiler.onnx.parameters import WEIGHT_INPUTS
from outboard_server.compiler.onnx.pytorch import Call, ExportRecord, calls_in, is_anonymous
from outboard_server.compiler.onnx.tensors import EMBEDDING_COPIES, spec_of

_MAX_MERGED_ELEMENTS = 1024  # PyTorch compares no larger ones, so those are tied on purpose
_ALIAS_NAME = re.compile(r"Identity_\d+")
_REPEATED_CALL = re.compile(r"_\d+(?=/)")  # the second call of "/fc/" is "/fc_1/"
_STATISTICS = (3, 4)  # among the inputs of BatchNormalization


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
    """PyTorch's older exporter leaves an Identity in place of each weight that it drops.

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
    """Its newer one leaves no trace in the graph, but notes what each node was given."""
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
    call: Call, record: ExportRecord, statistics: dict[tuple[str, int], str]
) -> Iterator[tuple[int, str]]:
    """A layer's second call is given the results of its first, so `statistics` remembers those."""
    for position in range(1, 5):
        state = record.state_called(call.argument(position))
        if position in _STATISTICS and state:
            statistics[call.module, position] = state
        if original := state or statistics.get((call.module, position)):
            yield position, original
        elif call.argument(position) == "None":  # the layer has no scale or bias
            yield position, f"{call.name}:{position}"


def _original_of_transpose(
    node: onnx.NodeProto, weights: list[str], record: ExportRecord
) -> Iterator[tuple[int, str]]:
    """A linear layer's MatMul takes the transpose of its weight, which needs a name of its own."""
    yield from ((1, f"{w}:1") for w in weights if w not in record.ingredients(node.input[1]))


def _originals(
    node: onnx.NodeProto, initializers: set[str], given: list[str], record: ExportRecord
) -> Iterator[tuple[int, str]]:
    """The name in PyTorch of each stored input that stands in for another tensor."""
    unclaimed, strangers = list(given), []
    for position, name in enumerate(node.input):
        if own := [state for state in record.state_behind(name) if state in unclaimed]:
            unclaimed = [state for state in unclaimed if state not in own]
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


def _separate_statistics(graph: onnx.GraphProto, meter: Meter) -> None:
    """Whoever has merged them, training must not move a statistic that serves as something else."""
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
    """A file can ask for any number of copies of a tensor, and of all that is noted in it."""
    serialized = tensor.SerializeToString()
    take_census(serialized, onnx.TensorProto, meter)
    meter.take(EMBEDDING_COPIES * len(serialized))


def _add_copy(graph: onnx.GraphProto, tensor: onnx.TensorProto, name: str, meter: Meter) -> None:
    _count_copy(tensor, meter)
    copy = graph.initializer.add()
    copy.CopyFrom(tensor)
    copy.name = name
