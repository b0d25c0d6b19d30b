"""What PyTorch's exporter records about gradients, which ONNX's operators cannot express."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx

from outboard_server.compiler.onnx.pytorch import (
    ExportRecord,
    TorchCall,
    calls_in,
    graphs_in,
    is_result_of,
)

_DETACH = "detach"


@dataclass
class GradientNotes:
    """Where a model stops or alters gradients. A node is known by its first output's name."""

    detached_inputs: dict[str, list[int]] = field(default_factory=dict)  # positions, by node
    detached_outputs: list[int] = field(default_factory=list)  # positions among the model's
    embeddings: dict[str, dict[str, Any]] = field(default_factory=dict)  # attributes, by node
    unplaced: list[str] = field(default_factory=list)  # values whose detach() cannot be located


class _Operand(NamedTuple):
    """A place where one of a call's nodes reads a tensor from outside the call."""

    node: onnx.NodeProto
    position: int

    @property
    def value(self) -> str:
        return self.node.input[self.position]


def read_gradient_notes(model: onnx.GraphProto, record: ExportRecord) -> GradientNotes:
    notes = GradientNotes()
    for graph in graphs_in(model):
        calls = calls_in(graph)
        finder = _DetachFinder(graph, calls, record)
        for call in calls.values():
            if (operands := finder.detached_operands(call)) is None:
                notes.unplaced.append(call.name)
            for node, position in operands or ():
                notes.detached_inputs.setdefault(node.output[0], []).append(position)
            if call.operator == "embedding" and (attributes := _embedding_attributes(call)):
                gathers = (node for node in call.nodes if node.op_type == "Gather" and node.output)
                notes.embeddings |= {node.output[0]: attributes for node in gathers}
    if len(record.outputs) == len(model.output):
        outputs = enumerate(record.outputs)
        notes.detached_outputs = [k for k, name in outputs if is_result_of(_DETACH, name)]
    notes.unplaced += [
        tensor.name
        for tensor in model.initializer
        if record.is_parameter(tensor.name)
        and any(is_result_of(_DETACH, part) for part in record.ingredients(tensor.name))
    ]
    return notes


def _embedding_attributes(call: TorchCall) -> dict[str, Any]:
    padding, scales = call.argument(2), call.argument(3)
    attributes: dict[str, Any] = {}
    if padding.isdecimal() and len(padding) < 19:
        attributes["padding_index"] = int(padding)
    if scales == "True":
        attributes["scale_by_frequency"] = True
    return attributes


class _DetachFinder:
    """Locates detach() calls. The optimizer removes their nodes, but readers still name them."""

    def __init__(
        self, graph: onnx.GraphProto, calls: dict[str, TorchCall], record: ExportRecord
    ) -> None:
        self._calls = calls
        self._record = record
        self._makers = {
            name: call for call in calls.values() for node in call.nodes for name in node.output
        }
        self._literals = {t.name for t in graph.initializer if not record.state_behind(t.name)}
        self._literals.update(*(node.output for node in graph.node if node.op_type == "Constant"))

    def detached_operands(self, call: TorchCall) -> list[_Operand] | None:
        """Return a call's detached operands, or None if the file does not show which they are."""
        removed = {t for t in call.tensors if is_result_of(_DETACH, t) and t not in self._calls}
        if call.operator.startswith(_DETACH):
            return self._operands(call)
        if not removed:
            return []
        operands = self._operands(call)
        values = list(dict.fromkeys(operand.value for operand in operands))
        unmatched = [v for v in values if not any(self._is(v, name) for name in call.tensors)]
        unseen = [t for t in dict.fromkeys(call.tensors) if not any(self._is(v, t) for v in values)]
        if len(unmatched) == len(unseen):  # Then they pair up, in order.
            detached = {v for v, name in zip(unmatched, unseen, strict=True) if name in removed}
            return [operand for operand in operands if operand.value in detached]
        if len(operands) == len(call.tensors):  # A value may have two names, as in x * x.detach().
            pairs = list(zip(operands, call.tensors, strict=True))
            if all(name in unseen or self._is(operand.value, name) for operand, name in pairs):
                return [operand for operand, name in pairs if name in removed]
        # A detached constant is a literal, and has no gradient to stop.
        is_all_explained = not unmatched and len(operands) == len(call.tensors) - len(removed)
        return [] if is_all_explained else None

    def _operands(self, call: TorchCall) -> list[_Operand]:
        return [
            _Operand(node, position)
            for node in call.nodes
            if node.output and node.op_type not in ("Shape", "Size")
            for position, name in enumerate(
                node.input[:1] if node.op_type == "CastLike" else node.input
            )
            if name and name not in self._literals and self._makers.get(name) is not call
        ]

    def _is(self, value: str, name: str) -> bool:
        """Return whether a value of the file is the tensor that calls know by this name."""
        if is_result_of(_DETACH, name) and name not in self._calls:
            return False  # This holds even if the value has inherited the name, as an output does.
        maker = self._makers.get(value)
        is_state = self._record.state_called(name) in self._record.state_behind(value)
        return is_state or name in (value, maker and maker.name)
