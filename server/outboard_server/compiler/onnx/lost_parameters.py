"""Finds the parameters that the optimizer of PyTorch's exporter has left unable to train."""

import re
from collections.abc import Iterator, Sequence

import onnx

from outboard_protocol.errors import quoted
from outboard_server.compiler.onnx.ordering import names_read
from outboard_server.compiler.onnx.pytorch import ExportRecord, TorchCall, is_result_of

# These operators use each element of a parameter at most once, so their results train as it would.
# "val" is a step within a call, and "zeros" is an RNN's first state, which takes only its width.
_REARRANGED = re.compile(
    r"(val|zeros|alias|cat|chunk|clone|contiguous|flatten|flip|getitem|numpy_t|permute|reshape"
    r"|select|slice|split|split_with_sizes|squeeze|stack|t|to|_to_copy|transpose|type_as|unbind"
    r"|unsqueeze|_unsafe_view|view)[_\d]*"
)
_ARITHMETIC = "(add|sub|mul|div|pow)"  # These are removed if an operand is a scalar 0 or 1.


def lost_parameters(
    graph: onnx.GraphProto, calls: Sequence[TorchCall], record: ExportRecord
) -> Iterator[str]:
    """Yield a sentence for each lost parameter, which says what has become of it."""
    read = {name for node in graph.node for name in names_read(node)}
    read.update(value.name for value in graph.output)
    weights = {
        tensor.name: record.state_behind(tensor.name)
        for tensor in graph.initializer
        if tensor.name in read and record.is_parameter(tensor.name)
    }
    for name, state in weights.items():
        if state != [name] and not _trains_like_its_source(name, state, weights, record):
            yield f"the exporter has computed {quoted(name)} from {quoted(state[0])} in advance"

    # A parameter that is not stored may just be one that the module does not use.
    stored = {name for state in weights.values() for name in state}
    given = {name for call in calls for name in record.state_given_to(call)}
    missing = [name for name in record.parameters if name not in stored]
    for name in filter(given.__contains__, missing):
        yield f"the exporter has dropped the parameter {quoted(name)}"
    if missing and _shows_a_removed_use(graph, calls, weights, record):
        listed = ", ".join(map(quoted, missing[:3])) + (" and others" if missing[3:] else "")
        yield f"the exporter has removed an operator, and the file lacks the parameter(s) {listed}"


def _trains_like_its_source(
    name: str, state: list[str], weights: dict[str, list[str]], record: ExportRecord
) -> bool:
    if any(source in weights for source in state):  # Training would move the two apart.
        return False
    steps = [step for step in (name, *record.ingredients(name)) if step not in state]
    return all(_REARRANGED.fullmatch(step) or step.startswith(f"{state[0]}:") for step in steps)


def _shows_a_removed_use(
    graph: onnx.GraphProto,
    calls: Sequence[TorchCall],
    weights: dict[str, list[str]],
    record: ExportRecord,
) -> bool:
    """Return whether the remaining calls still name the result of one that was removed."""
    present = {call.name for call in calls} | {tensor.name for tensor in graph.initializer}
    present.update(part for name in list(present) for part in record.ingredients(name))
    named = {name for call in calls for name in call.tensors}.union(record.outputs)
    if any(is_result_of(_ARITHMETIC, name) for name in named - present):
        return True
    # If that result was equal to another weight, as zeros often are, the two were merged.
    return any(
        weights.get(name, [name]) != [name] and name not in call.tensors
        for call in calls
        if not record.state_given_to(call)
        for node in call.nodes
        for name in node.input
    )
