"""What torch.onnx.export notes of the module in a graph's metadata. Other files have none."""

import re
from collections.abc import Iterable

import onnx

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_SIGNATURE_LINE = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^'\n]+)'", re.M)
_CALL = "pkg.torch.onnx.fx_node"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


class ExportRecord:
    def __init__(self, graph: onnx.GraphProto) -> None:
        lines = _SIGNATURE_LINE.findall(_entry(graph.metadata_props, _SIGNATURE))
        self._state = {placeholder: name for placeholder, _, name in lines}
        self._kinds = {name: kind for _, kind, name in lines}
        self._ingredients = {
            value.name: re.findall(r"'([^']*)'", folded)
            for value in graph.value_info
            if lines and (folded := _entry(value.metadata_props, _FOLDED_FROM))
        }

    def state_given_to(self, node: onnx.NodeProto) -> list[str]:
        """The parameters and buffers among the arguments of the call that the node comes from."""
        mentioned = re.findall(r"%(\w+)", _entry(node.metadata_props, _CALL))
        return [self._state[name] for name in mentioned if name in self._state]

    def is_parameter(self, name: str) -> bool | None:
        """Whether an initializer is a parameter, or was computed from one. None if unrecorded."""
        if name in self._kinds:
            return self._kinds[name] == "PARAMETER"
        if name in self._ingredients:
            return "PARAMETER" in map(self._kinds.get, self._ingredients[name])
        return None

    def is_literal(self, name: str) -> bool:
        """Whether an initializer is known to owe nothing to the module's state."""
        return name not in self._kinds and self.is_parameter(name) is False


def _entry(entries: Iterable[onnx.StringStringEntryProto], key: str) -> str:
    return next((entry.value for entry in entries if entry.key == key), "")
