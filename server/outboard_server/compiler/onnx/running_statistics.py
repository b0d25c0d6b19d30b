"""Makes a model's graph return the new running statistics of its batch norms."""

from collections.abc import Collection, Iterator

from outboard_protocol import wire
from outboard_protocol.graph import Graph, Node

# A statistic that passes through one of these operators is still the same statistic.
_COPIES = {"Identity", "Cast", "CastLike"}
# PyTorch exports an instance norm as a batch norm whose statistics are repeated for each sample.
_REPEATS = {"Expand", "Tile"}


def track_statistics(graph: Graph, stored: Collection[str], is_pytorch: bool) -> dict[str, bool]:
    """Append an output to the graph for each stored statistic.

    Return their names in that order, each with whether the file has its batch norm in training.
    """
    tracker = _Tracker(stored, is_pytorch)
    tracker.add_to(graph)
    starts = [Node("onnx", "Identity", [name], [new], {}) for name, new in tracker.running.items()]
    graph.nodes[:0] = starts
    graph.outputs += tracker.running.values()
    return {name: name in tracker.flagged for name in tracker.running}


class _Tracker:
    """Gives each statistic a second name, which every batch norm that uses it assigns in order.

    That holds in branches and loops too, since they share the names around them.
    """

    def __init__(self, stored: Collection[str], is_pytorch: bool) -> None:
        self.running: dict[str, str] = {}
        self.flagged: set[str] = set()
        self._is_pytorch = is_pytorch
        self._sources = {name: name for name in stored}

    def add_to(self, graph: Graph) -> None:
        graph.nodes = [result for node in graph.nodes for result in (node, *self._updates(node))]

    def _updates(self, node: Node) -> Iterator[Node]:
        for subgraph in node.subgraphs:
            self.add_to(subgraph)
        operator = node.operator.partition("@")[0]
        sources = [self._sources.get(name, "") for name in node.inputs]
        if operator in _COPIES or (self._is_pytorch and operator in _REPEATS):
            self._sources.update(zip(node.outputs[:1], sources, strict=False))
        if operator != "BatchNormalization" or not _flag(node, "spatial", True):
            return
        statistics = sources[3:]
        if len(set(filter(None, statistics))) != 2:  # The statistics are computed, not stored.
            return
        self._sources.update(zip(node.outputs[1:], statistics, strict=False))
        has_flag = node.operator == operator  # In older opsets, extra outputs mean training.
        is_on = _flag(node, "training_mode", False) if has_flag else len(node.outputs) > 1
        if is_on:
            self.flagged.update(statistics)
        for name in statistics:
            self.running.setdefault(name, f"{wire.UNNAMED_PREFIX}running{len(self.running)}")
        running = [self.running[name] for name in statistics]
        attributes = {
            "momentum": node.attributes.get("momentum"),
            "training_mode": is_on,
            "unbiased": self._is_pytorch,
        }
        inputs = [node.inputs[0], *running]
        yield Node("outboard", "RunningStatistics", inputs, running, attributes, node.source)


def _flag(node: Node, name: str, default: bool) -> bool:
    """Return a flag, or the default if it is no integer. Decoding refuses such a node later."""
    value = node.attributes.get(name)
    return bool(value) if isinstance(value, int) else default
