"""Saves, lists and deletes a workspace's functions."""

from outboard._src.eager.tensor import Executor
from outboard._src.saved.interface import encode_argument, encode_result, encode_tree
from outboard._src.trace_cache.cache import Traced
from outboard._src.tracing import trees
from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol import graph as graphs
from outboard_protocol import limits
from outboard_protocol.graph import Node
from outboard_protocol.v1 import functions_pb2 as pb
from outboard_protocol.v1 import graph_pb2
from outboard_protocol.v1.functions_pb2_grpc import FunctionsStub


def save(
    executor: Executor, name: str, labels: list[str], traced: Traced, timeout: float | None = None
) -> None:
    key = traced.key
    by_name = trees.Branch(dict, tuple(labels), key.structures)
    interface = pb.Interface(
        arguments=encode_tree(by_name, map(encode_argument, key.leaves)),
        results=encode_tree(traced.structure, map(encode_result, traced.leaves)),
        needs_exact_shapes=traced.assumptions.has_read_shapes,
        timeout=timeout,
    )
    graph = graphs.decode(traced.encoded)
    for held in reversed(traced.captured):  # They would end with this client, so become constants.
        value = {"value": executor.runner.fetch(held)}
        graph.nodes.insert(0, Node("onnx", "Constant", [], [graph.inputs.pop().name], value))
    options = graph_pb2.Graph.FromString(traced.encoded.serialized)
    encoded = graphs.encode(
        graph,
        traced.blob_specs,
        assumed_models=options.assumed_models,
        assumed_functions=options.assumed_functions,
        tf32=options.tf32,
    )
    header = pb.SavedFunction(name=limits.check_name(name, "function"), interface=interface)
    executor.remote.upload_graph(FunctionsStub, "SaveFunction", header, encoded)


def names(remote: RemoteWorkspace) -> list[str]:
    return list(remote.call(FunctionsStub, "ListFunctions", pb.ListFunctionsRequest()).names)


def delete(remote: RemoteWorkspace, name: str) -> None:
    request = pb.FunctionName(name=limits.check_name(name, "function"))
    remote.call(FunctionsStub, "DeleteFunction", request, waits=True)
