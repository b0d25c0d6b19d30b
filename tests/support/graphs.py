"""Graphs written by hand, for what the SDK does not emit."""

import numpy as np

from outboard._src.transport.remote_graph import RemoteGraph, StepOptions
from outboard_protocol import graph
from outboard_protocol.graph import Graph, Input, Node


def op(outputs, operator, inputs="", **attributes):
    """Names are separated by spaces, and "_" leaves one out."""
    domain, _, name = operator.rpartition(".")
    names = [["" if n == "_" else n for n in listed.split()] for listed in (inputs, outputs)]
    return Node(domain or "onnx", name, *names, attributes)


def constant(name, value, dtype=None):
    return op(name, "Constant", value=np.asarray(value, dtype))


def block(inputs, nodes, outputs):
    return Graph([Input(name) for name in inputs.split()], nodes, outputs.split())


def registered(ws, body, timeout=None):
    """A function from arrays to a list of arrays."""
    remote = RemoteGraph(ws._remote, lambda: graph.encode(body))

    def run(*feeds, **options):
        return remote.run([np.asarray(feed) for feed in feeds], StepOptions(timeout, **options))

    run.handle = remote.register()
    return run


def endless_loop(counter="@count"):
    """Assigns a blob before it starts, and on each trip."""
    count = op(counter, "Add", f"{counter} one")
    body = block("trip going", [count], "going")
    return block("", [constant("one", 1), count, op("", "Loop", body=body)], "")
