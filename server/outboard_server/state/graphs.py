"""What the server does with an uploaded graph before any run: decode, register, describe, sign.

A graph arrives as arrays: its serialized message, and then its constants. Decoding and describing
need no device. They take a time slice all the same, since a busy Python thread slows all others.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from outboard_kernels.program import Spec
from outboard_protocol.v1 import graph_pb2
from outboard_server.compiler.decoding import DECODING, decode_module
from outboard_server.compiler.graph.module import Module
from outboard_server.compiler.operators import find_operator
from outboard_server.execution.planning import output_specs
from outboard_server.execution.quotas.budget import Kind
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.state.foreign import with_foreign_blobs
from outboard_server.state.transaction import time_slice_in
from outboard_server.state.workspace import Workspace


def decode(workspace: Workspace, arrays: Sequence[np.ndarray]) -> Module:
    """Return the graph as a module, for which whoever keeps it must pay."""
    with (
        time_slice_in(workspace, workspace.home) as time_slice,
        current_caller.get().metering(DECODING, time_slice.yield_point) as meter,
    ):
        return decode_module(arrays[0].data, arrays[1:], meter)


def register(workspace: Workspace, module: Module) -> None:
    """Keep a module under its handle, at the caller's expense, until memory gets short."""
    workspace.require_existence()
    memory = current_caller.get().account.memory
    with memory.charge(module.nbytes, "the graph", Kind.CACHED) as charge:
        workspace.graphs.put(module.handle, module, charge)


def describe(
    workspace: Workspace,
    arrays: Sequence[np.ndarray],
    feeds: Sequence[Spec],
    keeps_copies: bool = False,
) -> list[Spec]:
    """Return the specs of the graph's outputs, without running it.

    If it `keeps_copies`, the saved functions that it has copied may have been replaced since.
    """
    with (
        time_slice_in(workspace, workspace.home) as time_slice,
        current_caller.get().metering(DECODING, time_slice.yield_point) as meter,
    ):
        module = decode_module(arrays[0].data, arrays[1:], meter)
        if keeps_copies:
            module = dataclasses.replace(module, assumed_functions={})
        workspace.require_current(module)
        with with_foreign_blobs(workspace, module, workspace.contents.blobs) as blobs:
            return output_specs(blobs, module, feeds, time_slice)


def signed(module: Module, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Return a module's arrays, with the caller among the authors of each foreign read.

    Clients copy a saved function's nodes into their own graphs, jobs and functions. A name that is
    in the node itself goes along with every such copy.
    """
    if not module.foreign_blobs:
        return arrays
    message = graph_pb2.Graph.FromString(arrays[0].tobytes())
    _sign(message, current_caller.get().account.user)
    return [np.frombuffer(message.SerializeToString(deterministic=True), np.uint8), *arrays[1:]]


def _sign(graph: graph_pb2.Graph, author: str) -> None:
    for node in graph.nodes:
        for attribute in node.attributes.values():
            if attribute.HasField("graph"):
                _sign(attribute.graph, author)
        if find_operator(node.domain, node.operator).reads_foreign:
            authors = node.attributes["authors"].texts.values
            if author not in authors:
                authors.append(author)
