"""Puts nodes in an order in which they can run."""

import heapq
from collections.abc import Iterator, Sequence

import onnx

from outboard_protocol.errors import GraphError, quoted


def in_running_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Sort nodes topologically, staying near the exporter's order, which is usually good."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise GraphError(f"the model computes {quoted(name)} twice")
            producers[name] = position
    awaited = [{producers[name] for name in names_read(n) if name in producers} for n in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for position, sources in enumerate(awaited):
        for source in sources:
            readers[source].append(position)

    ready = [position for position, sources in enumerate(awaited) if not sources]
    ordered = []
    while ready:
        ordered.append(nodes[position := heapq.heappop(ready)])
        for reader in readers[position]:
            awaited[reader].remove(position)
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        cycle = [nodes[position] for position in _find_cycle(awaited)]
        path = " -> ".join(
            f"{node.op_type} {quoted(node.name or node.output[0])}" for node in cycle
        )
        raise GraphError(f"the model has a cycle: {path}")
    return ordered


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and the names that its subgraphs take from outside."""
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {name for inner in graph.node for name in inner.output}
        own.update(value.name for value in graph.input)
        own.update(tensor.name for tensor in graph.initializer)
        read = {name for inner in graph.node for name in names_read(inner)}
        yield from read.union(value.name for value in graph.output) - own


def _find_cycle(awaited: Sequence[set[int]]) -> list[int]:
    """Return a cycle. Each node that still waits does so for another, so following them loops."""
    position = next(position for position, sources in enumerate(awaited) if sources)
    visited: dict[int, int] = {}
    while position not in visited:
        visited[position], position = len(visited), min(awaited[position])
    return [position, *reversed(list(visited)[visited[position] :])]
