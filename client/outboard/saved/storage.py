"""Sends saved functions to the server, and fetches them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from outboard import graph as graphs
from outboard import limits, wire
from outboard.eager.executor import Executor
from outboard.errors import quoted
from outboard.graph import EncodedGraph, Node
from outboard.saved.interface import encode_argument, encode_result, encode_tree
from outboard.saved.loaded import LoadedFunction
from outboard.tracing import trees
from outboard.tracing.cache import Traced
from outboard.tracing.calls import Call
from outboard.transport import transfers
from outboard.transport.remote import RemoteWorkspace
from outboard.v1 import functions_pb2 as pb
from outboard.v1 import graph_pb2
from outboard.v1.functions_pb2_grpc import FunctionsStub


def save(executor: Executor, name: str, call: Call, parameters: list[str], traced: Traced) -> None:
    by_name = trees.Branch(dict, tuple(parameters), call.structures)
    interface = pb.Interface(
        arguments=encode_tree(by_name, map(encode_argument, call.leaves)),
        results=encode_tree(traced.structure, map(encode_result, traced.leaves)),
        needs_exact_shapes=traced.needs_exact_shapes,
    )
    graph = graphs.decode(traced.graph)
    for held in reversed(traced.captured):  # eager tensors end with this client
        value = {"value": executor.fetch(held)}
        graph.nodes.insert(0, Node("onnx", "Constant", [], [graph.inputs.pop().name], value))
    options = graph_pb2.Graph.FromString(traced.graph.serialized)
    assumed = {blob: wire.decode_spec(spec) for blob, spec in options.assumed_blobs.items()}
    serialized, constants = graphs.encode(graph, assumed, tf32=options.tf32)
    header = pb.SavedFunction(
        name=limits.check_name(name, "function"),
        interface=interface,
        graph_bytes=len(serialized),
        constants=map(wire.encode_spec, constants),
    )
    arrays = [np.frombuffer(serialized, np.uint8), *constants]
    executor.remote.upload("SaveFunction", header, quoted(name), arrays, FunctionsStub)


def load(remote: RemoteWorkspace, name: str, blobs: Any) -> tuple[Callable[..., Any], bool]:
    """A Python function that applies the saved graph to `blobs[...]`, and whether it uses TF32."""
    request = pb.FunctionName(name=limits.check_name(name, "function"))

    def read(responses: Iterator[pb.SavedFunction]) -> LoadedFunction:
        header = transfers.header_of(responses)
        as_bytes = graph_pb2.TensorSpec(dtype=graph_pb2.DTYPE_UINT8, shape=[header.graph_bytes])
        specs = [as_bytes, *header.constants]
        serialized, *constants = transfers.download(quoted(name), specs, header, responses)
        encoded = EncodedGraph(serialized.tobytes(), constants)
        return LoadedFunction(name, header.interface, encoded, blobs)

    function = remote.download(FunctionsStub, "LoadFunction", request, read)
    return function, function.tf32


def names(remote: RemoteWorkspace) -> list[str]:
    return list(remote.call(FunctionsStub, "ListFunctions", pb.ListFunctionsRequest()).names)


def delete(remote: RemoteWorkspace, name: str) -> None:
    request = pb.FunctionName(name=limits.check_name(name, "function"))
    remote.call(FunctionsStub, "DeleteFunction", request, waits=True)
