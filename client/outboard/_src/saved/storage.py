"""Sends saved functions to the server, and fetches them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from outboard._src.eager.executor import Executor
from outboard._src.saved.interface import encode_argument, encode_result, encode_tree
from outboard._src.saved.loaded import LoadedFunction
from outboard._src.trace_cache.cache import Traced
from outboard._src.trace_cache.calls import Call
from outboard._src.tracing import trees
from outboard._src.transport import transfers
from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol import graph as graphs
from outboard_protocol import limits, wire
from outboard_protocol.errors import quoted
from outboard_protocol.graph import Node
from outboard_protocol.v1 import functions_pb2 as pb
from outboard_protocol.v1 import graph_pb2
from outboard_protocol.v1.functions_pb2_grpc import FunctionsStub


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
    serialized, constants = graphs.encode(
        graph,
        assumed,
        assumed_models=options.assumed_models,
        assumed_functions=options.assumed_functions,
        tf32=options.tf32,
    )
    header = pb.SavedFunction(
        name=limits.check_name(name, "function"),
        interface=interface,
        graph_bytes=len(serialized),
        constants=map(wire.encode_spec, constants),
    )
    arrays = [np.frombuffer(serialized, np.uint8), *constants]
    executor.remote.upload("SaveFunction", header, quoted(name), arrays, FunctionsStub)


def fetch(
    remote: RemoteWorkspace, name: str, blobs: Any, known: LoadedFunction | None = None
) -> LoadedFunction:
    """Gives `known` itself, with no download, if the function still has that version."""

    def read(responses: Iterator[pb.SavedFunction]) -> LoadedFunction:
        header, graph = transfers.download_graph(quoted(name), responses)
        if known and known.version == header.version:
            return known
        return LoadedFunction(name, header, graph, blobs)

    version = known.version if known else b""
    request = pb.FunctionName(name=limits.check_name(name, "function"), known_version=version)
    return remote.download(FunctionsStub, "LoadFunction", request, read)


def names(remote: RemoteWorkspace) -> list[str]:
    return list(remote.call(FunctionsStub, "ListFunctions", pb.ListFunctionsRequest()).names)


def delete(remote: RemoteWorkspace, name: str) -> None:
    request = pb.FunctionName(name=limits.check_name(name, "function"))
    remote.call(FunctionsStub, "DeleteFunction", request, waits=True)
