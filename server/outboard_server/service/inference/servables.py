"""A servable is a model or a saved function, as an application calls it."""

import hashlib
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from outboard_kernels.program import Spec
from outboard_protocol import graph as graphs
from outboard_protocol import wire
from outboard_protocol.errors import DataDependentError, GraphError, PermissionDeniedError
from outboard_protocol.graph import EncodedGraph, Graph, Input, Node
from outboard_protocol.v1 import graph_pb2
from outboard_protocol.v1.functions_pb2 import Interface
from outboard_server.compiler.decoding import DECODING
from outboard_server.compiler.graph.footprint import measure_footprint
from outboard_server.compiler.graph.module import Module
from outboard_server.compiler.onnx.model import Model
from outboard_server.execution.quotas.budget import Kind
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.service.inference import signatures
from outboard_server.service.inference.signatures import Port, Signature
from outboard_server.state import graphs as modules
from outboard_server.state.contents import SavedFunction
from outboard_server.state.foreign import with_foreign_blobs
from outboard_server.state.workspace import Workspace

_signatures = weakref.WeakKeyDictionary[Model | SavedFunction, Signature]()


@dataclass(frozen=True)
class Servable:
    """What a name stood for at one moment. Only methods that say so are quick."""

    workspace: Workspace
    name: str
    definition: Model | SavedFunction

    @classmethod
    def find(cls, workspace: Workspace, name: str) -> "Servable | None":
        """Look a name up, quickly. A model hides a function of the same name."""
        contents = workspace.contents
        definition = contents.models.get(name) or contents.saved_functions.get(name)
        return cls(workspace, name, definition) if definition else None

    def known_signature(self) -> Signature | None:
        """Return the signature if that is quick. If so, `known_module` is quick too."""
        return _signatures.get(self.definition)

    def signature(self) -> Signature:
        definition = self.definition
        if isinstance(definition, Model):
            signature = signatures.of_model(definition.description)
        else:
            signature = signatures.of_function(Interface.FromString(definition.interface))
        definition.version  # noqa: B018  Its first use takes time, and must not be on the loop.
        return _signatures.setdefault(definition, signature)

    def known_module(self, optional: tuple[str, ...]) -> Module | None:
        return self.workspace.graphs.get((self.name, self.definition.version, optional))

    def module(self, optional: tuple[str, ...] = ()) -> Module:
        """Return a module that takes the inputs, and then these optional ones."""
        if module := self.known_module(optional):
            return module
        module = modules.decode(self.workspace, self._graph(optional))
        if module.graph.assigned_blobs:
            raise PermissionDeniedError("the function assigns blobs, and inference changes nothing")
        if isinstance(self.definition, SavedFunction):
            timeout = Interface.FromString(self.definition.interface).timeout
            module = replace(module, timeout=timeout)
        memory = current_caller.get().account.memory
        with memory.charge(module.nbytes, "the graph", Kind.CACHED) as charge:
            self.workspace.graphs.put(
                (self.name, self.definition.version, optional), module, charge
            )
        return module

    def version(self, serials: Iterable[int]) -> str:
        """Name the graph and the values that it reads, quickly. In Triton a version is an int64."""
        digest = hashlib.sha256(self.definition.version + np.fromiter(serials, "<i8").tobytes())
        return str(int.from_bytes(digest.digest()[:8]) >> 1)

    def current_version(self) -> str:
        workspace, module = self.workspace, self.module()
        with with_foreign_blobs(workspace, module, {}) as foreign, workspace.lock:
            workspace.require_current(module)
            own = map(workspace.blob, module.blobs_read)
            blobs = [*own, *map(foreign.__getitem__, module.foreign_blobs)]
            return self.version(blob.version.serial for blob in blobs)

    def outputs(self) -> dict[str, Port]:
        """Describe the outputs. A function declares none, so it is lowered to find them."""
        outputs = (signature := self.signature()).outputs
        if isinstance(self.definition, Model):
            return outputs
        interface = Interface.FromString(self.definition.interface)
        feeds = [Spec(*spec) for spec in signatures.example_inputs(interface).values()]
        try:
            specs = modules.describe(self.workspace, self._graph(()), feeds)
        except DataDependentError:
            return outputs
        ports = (signatures.port_of(spec, interface) for spec in specs)
        return outputs | dict(zip(signature.computed, ports, strict=True))

    def _graph(self, optional: Collection[str]) -> list[np.ndarray]:
        """Return the graph to run, as a client would upload it. It assumes this definition."""
        definition, assumed = self.definition, {self.name: self.definition.version}
        with current_caller.get().metering(DECODING) as meter:
            if isinstance(definition, Model):
                measure_footprint(definition.graph.serialized, graph_pb2.Graph, meter)
                encoded = graphs.encode(_calling(definition, optional), assumed_models=assumed)
            else:
                measure_footprint(definition.arrays[0].data, graph_pb2.Graph, meter)
                encoded = _as_saved(definition, assumed)
        return [np.frombuffer(encoded.serialized, np.uint8), *encoded.constants]


def _calling(model: Model, optional: Collection[str]) -> Graph:
    """Return a graph that calls the model with its blobs, and with the given optional inputs."""
    description, body = model.description, graphs.decode(model.graph)
    given = [item.value for item in description.optional_inputs if item.port.name in optional]
    required = body.inputs[: len(description.inputs)]
    # A default is a constant or a blob. The blob is still passed, so that the version is the same.
    body.nodes = [node for node in body.nodes if set(node.outputs).isdisjoint(given)]
    body.inputs = [
        Input(f"%default {position}") if each.name in given else each
        for position, each in enumerate(body.inputs)
    ] + [*map(Input, given)]
    arguments = [
        *(name for name, _ in required),
        *(wire.BLOB_PREFIX + blob for blob in description.blobs),
        *given,
    ]
    results = [f"%output {position}" for position in range(len(description.outputs))]
    call = Node("outboard", "Call", arguments, results, {"body": body})
    distinct = dict(zip([port.name for port in description.outputs], results, strict=True))
    return Graph([*required, *map(Input, given)], [call], list(distinct.values()))


def _as_saved(function: SavedFunction, assumed: dict[str, bytes]) -> EncodedGraph:
    """Return the function's graph, with the checks of blobs that `ws.load_function` makes."""
    saved = EncodedGraph(function.arrays[0].tobytes(), function.arrays[1:])
    options, graph = graph_pb2.Graph.FromString(saved.serialized), graphs.decode(saved)
    interface = Interface.FromString(function.interface)
    if len(signatures.of_function(interface).computed) != len(graph.outputs):
        raise GraphError("the function's interface does not describe its graph's outputs")
    for blob, spec in sorted(options.assumed_blobs.items()):
        port = signatures.port_of(wire.decode_spec(spec), interface)._asdict()
        graph.nodes.insert(0, Node("outboard", "AssumeSpec", [wire.BLOB_PREFIX + blob], [], port))
    models = options.assumed_models
    return graphs.encode(graph, assumed_models=models, assumed_functions=assumed, tf32=options.tf32)
