"""One version of a model: its graph, and how a call feeds that from inputs and blobs."""

from collections.abc import Mapping
from typing import Any

from outboard._src.blobs import Blobs
from outboard._src.models.signature import Signature
from outboard._src.tensor import Tensor, apply_many
from outboard_protocol.errors import InvalidArgumentError, quoted
from outboard_protocol.graph import Graph, Input
from outboard_protocol.v1.models_pb2 import ModelDescription


class Definition:
    def __init__(
        self, name: str, version: bytes, description: ModelDescription, graph: Graph
    ) -> None:
        self.version = version
        self.description = description
        self.signature = Signature(name, description)
        self._name = name
        self.graph = graph
        self._graphs_taking: dict[tuple[str, ...], Graph] = {(): graph}
        # The graph's names for the model's inputs, and the blobs that its other inputs hold.
        names, count = [name for name, _ in graph.inputs], len(description.inputs)
        self._values = dict(zip(self.signature.inputs, names, strict=False))
        self._values |= {item.port.name: item.value for item in description.optional_inputs}
        self._blobs = dict(zip(names[count:], description.blobs, strict=True))

    def inputs_read(self) -> set[str]:
        """Return the names of the inputs that any node reads."""
        read = {name for node in self.graph.nodes for name in node.names_read()}
        return {name for name, value in self._values.items() if value in read}

    def read_weights(self, blobs: Blobs) -> dict[str, Tensor]:
        return blobs.read(self.description.blobs, set(self.description.parameters))

    def apply(
        self,
        blobs: Blobs,
        inputs: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        training: bool | None,
    ) -> dict[str, Tensor]:
        """Return the outputs, and assign the running statistics that the call has moved."""
        self._require_mode(training)
        given = {self._values[name]: value for name, value in inputs.items()}
        operands = {value: weights[blob] for value, blob in self._blobs.items()} | given
        graph = self._graph_taking(given)
        names = [port.name for port in self.description.outputs]
        updated = self._statistics_updated(training, given)
        results = apply_many(
            "outboard.Call",
            len(graph.outputs) if updated else len(names),
            *(operands[name] for name, _ in graph.inputs),
            body=graph,
            training=training,
        )
        for position, blob in updated.items():
            blobs[blob] = results[len(names) + position]
        return dict(zip(names, results, strict=False))

    def _graph_taking(self, given: Mapping[str, Any]) -> Graph:
        """Return the graph with an input in place of each Constant that is overridden."""
        opened = tuple(sorted(given.keys() - {name for name, _ in self.graph.inputs}))
        if opened not in self._graphs_taking:
            nodes = [node for node in self.graph.nodes if set(node.outputs).isdisjoint(opened)]
            inputs = [*self.graph.inputs, *map(Input, opened)]
            self._graphs_taking[opened] = Graph(inputs, nodes, self.graph.outputs)
        return self._graphs_taking[opened]

    def _statistics_updated(
        self, training: bool | None, given: Mapping[str, Any]
    ) -> dict[int, str]:
        """Return the blobs of the statistics to assign, by position, except overridden ones."""
        overridden = {self._blobs.get(value) for value in given}
        return {
            position: statistic.blob
            for position, statistic in enumerate(self.description.training.statistics)
            if (statistic.is_updated_by_default if training is None else training)
            and statistic.blob not in overridden
        }

    def _require_mode(self, training: bool | None) -> None:
        if training is None:
            return
        modes = self.description.training
        obstacle = modes.obstacle_to_training if training else modes.obstacle_to_inference
        if training and not self.description.HasField("training"):
            obstacle = (
                "an earlier release loaded it, and kept no running statistics; write it out with "
                "model.export(path), and load that with replace=True"
            )
        if obstacle:
            raise InvalidArgumentError(
                f"the model {quoted(self._name)} cannot run with training={training}: {obstacle}"
            )
