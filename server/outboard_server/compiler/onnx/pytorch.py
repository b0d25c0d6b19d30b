"""What a file shows of the PyTorch module that it was exported from.

The newer exporter (dynamo=True) notes the module's state in the graph's metadata, and in each node
the call that it comes from. The older one leaves only names. Other files have none of this.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_STATE_LINE = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^'\n]+)'", re.M)
_MUTATION_LINE = re.compile(r"^\w+: BUFFER_MUTATION target='([^'\n]+)'", re.M)
_OUTPUT_LINE = re.compile(r"^(\w+): USER_OUTPUT", re.M)
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_CALL = re.compile(r"%(\w+) [^=]*=[^=]*=[^=]*=([^\]]*)\]\(args = \((.*)")
# The older exporter names a weight like this if it has computed it from the module's own.
_ANONYMOUS = re.compile(r"onnx::\w+_\d+")
# It names a parameter or a buffer by a path of attributes, unlike the names that optimizers invent.
_ATTRIBUTE_PATH = re.compile(r"(?!ortshared|_v_\d|\d+$)\w+(\.\w+)*")


class TorchCall(NamedTuple):
    """A call of a PyTorch operator, which became one or more nodes."""

    name: str  # the name of its result
    operator: str  # such as "embedding"
    arguments: list[str]  # as printed: "%x", "None", "0.1"; a list spans several
    tensors: list[str]  # the names of the arguments that are tensors
    module: str  # the path of the module that made it
    context: str  # that module's class, and the line of source
    nodes: list[onnx.NodeProto]

    def argument(self, position: int) -> str:
        return self.arguments[position] if position < len(self.arguments) else ""

    def has(self, *op_types: str) -> bool:
        return any(node.op_type in op_types for node in self.nodes)


class ExportRecord:
    def __init__(self, model: onnx.ModelProto) -> None:
        signature = _entry(model.graph.metadata_props, _SIGNATURE)
        lines = _STATE_LINE.findall(signature)
        self.is_pytorch = model.producer_name == "pytorch" or bool(signature)
        is_newer = signature or any(node.name.startswith("node_") for node in model.graph.node)
        self.is_of_older_exporter = self.is_pytorch and not is_newer
        self.outputs: list[str] = _OUTPUT_LINE.findall(signature)  # the names of their calls
        self.mutated_buffers: list[str] = _MUTATION_LINE.findall(signature)
        self.parameters = [name for _, kind, name in lines if kind == "PARAMETER"]
        self._state = {placeholder: name for placeholder, _, name in lines}
        self._kinds = {name: kind for _, kind, name in lines}
        self._ingredients = {
            value.name: re.findall(r"'([^']*)'", folded)
            for value in model.graph.value_info
            if lines and (folded := _entry(value.metadata_props, _FOLDED_FROM))
        }

    def state_called(self, placeholder: str) -> str | None:
        """Return the parameter or buffer that calls know by this name."""
        return self._state.get(placeholder.removeprefix("%"))

    def state_given_to(self, call: TorchCall) -> list[str]:
        """Return the parameters and buffers among a call's arguments."""
        return [self._state[name] for name in call.tensors if name in self._state]

    def state_behind(self, name: str) -> list[str]:
        """Return the parameters and buffers that an initializer is, or was computed from."""
        if name in self._kinds:
            return [name]
        return [part for part in self.ingredients(name) if part in self._kinds]

    def ingredients(self, name: str) -> list[str]:
        """Return the values that the exporter computed an initializer from."""
        return self._ingredients.get(name, [])

    def note_ingredients(self, graph: onnx.GraphProto, name: str, state: list[str]) -> None:
        """Record an initializer's sources, in the graph too, so that an export keeps the note."""
        self._ingredients[name] = state
        graph.value_info.add(name=name).metadata_props.add(key=_FOLDED_FROM, value=repr(state))

    def is_unlabelled_state(self, name: str) -> bool:
        """Return whether an initializer is a parameter or a buffer, if the file omits which."""
        return self.is_of_older_exporter and bool(_ATTRIBUTE_PATH.fullmatch(name))

    def is_parameter(self, name: str) -> bool | None:
        """Return whether an initializer is or stems from a parameter, or None if unrecorded."""
        if name in self._kinds or name in self._ingredients:
            return "PARAMETER" in map(self._kinds.get, self.state_behind(name))
        return None

    def is_literal(self, name: str) -> bool:
        """Return whether an initializer is known not to depend on the module's state."""
        return name not in self._kinds and self.is_parameter(name) is False


def calls_in(graph: onnx.GraphProto) -> dict[str, TorchCall]:
    """Return the graph's calls by name, in order. Those of its subgraphs are left out."""
    calls: dict[str, TorchCall] = {}
    for node in graph.node:
        if found := _CALL.match(_entry(node.metadata_props, "pkg.torch.onnx.fx_node")):
            if found[1] not in calls:
                calls[found[1]] = _call(node, *found.groups())
            calls[found[1]].nodes.append(node)
    return calls


def all_calls(graph: onnx.GraphProto) -> list[TorchCall]:
    """Return the calls of the graph and of all its subgraphs."""
    return [call for inner in graphs_in(graph) for call in calls_in(inner).values()]


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield the graph and all of its subgraphs."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from graphs_in(attribute.g)


def is_anonymous(name: str) -> bool:
    return bool(_ANONYMOUS.fullmatch(name))


def is_result_of(operator: str, name: str) -> bool:
    """Return whether a call is named after `operator`. A removed call leaves only its name."""
    return bool(re.fullmatch(rf"{operator}[_\d]*", name))


def _call(node: onnx.NodeProto, name: str, target: str, rest: str) -> TorchCall:
    def listed(key: str) -> list[str]:
        """Return the entry for the call's module, which precedes that for the call itself."""
        return re.findall(r"'([^']*)'", _entry(node.metadata_props, key))[-2:-1]

    line = _entry(node.metadata_props, "pkg.torch.onnx.stack_trace").strip().rpartition("\n")[2]
    return TorchCall(
        name=name,
        operator=target.removeprefix("torch.ops.aten.").partition(".")[0],
        arguments=rest.partition("), kwargs")[0].rstrip(",").split(", "),
        tensors=re.findall(r"%(\w+)", rest),
        module="".join(listed("pkg.torch.onnx.name_scopes")),
        context=" ".join([*listed("pkg.torch.onnx.class_hierarchy"), line]),
        nodes=[],
    )


def _entry(entries: Iterable[onnx.StringStringEntryProto], key: str) -> str:
    return next((entry.value for entry in entries if entry.key == key), "")
