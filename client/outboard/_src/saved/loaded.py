"""A saved graph as a Python function again."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from outboard._src.blobs import Blobs
from outboard._src.saved.interface import decode_tree
from outboard._src.tensor import Tensor, apply, apply_many, learn_specs
from outboard._src.tracing import trees
from outboard._src.tracing.trace import current_trace
from outboard._src.transport import transfers
from outboard_protocol import graph as graphs
from outboard_protocol import limits, wire
from outboard_protocol.errors import InvalidArgumentError, StaleGraphError, TracingError, quoted
from outboard_protocol.graph import EncodedGraph, Input
from outboard_protocol.v1 import functions_pb2 as pb
from outboard_protocol.v1 import graph_pb2
from outboard_protocol.v1.functions_pb2_grpc import FunctionsStub
from outboard_protocol.v1.models_pb2 import GetModelRequest
from outboard_protocol.v1.models_pb2_grpc import ModelsStub


class LoadedFunction:
    """One saved version. Its blobs become inputs and outputs, so that it nests in any trace."""

    def __init__(
        self, name: str, header: pb.SavedFunction, encoded: EncodedGraph, blobs: Blobs
    ) -> None:
        interface = header.interface
        self.name = name
        self.version = header.version
        self._blobs = blobs
        self._is_exact = interface.needs_exact_shapes
        self._arguments = decode_tree(interface.arguments)
        self._results = decode_tree(interface.results)
        options = graph_pb2.Graph.FromString(encoded.serialized)
        self.tf32 = options.tf32
        self.assumed_models = dict(options.assumed_models)
        self._reads = dict(options.assumed_blobs)
        self._body = graph = graphs.decode(encoded)
        assigned = (name for node in graph.nodes for name in node.outputs)
        self._writes = list({n[1:]: None for n in assigned if n.startswith(wire.BLOB_PREFIX)})
        graph.nodes = [
            node._replace(inputs=_as_locals(node.inputs), outputs=_as_locals(node.outputs))
            for node in graph.nodes
        ]
        graph.inputs += [Input(_local(blob)) for blob in self._reads]
        graph.outputs += map(_local, self._writes)
        # Only a graph that was not traced can still name blobs, which are those of where it runs.
        self.names_blobs = any(name.startswith(wire.BLOB_PREFIX) for name in _names_in(graph))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._arguments, args, strict=False)) | kwargs
        is_each_given_once = len(args) + len(kwargs) == len(self._arguments)
        if not is_each_given_once or given.keys() != self._arguments.keys():
            raise self._misuse(f"takes ({', '.join(self._arguments)})")
        inputs = [
            operand
            for name, expected in self._arguments.items()
            for operand in self._operands(name, expected, given[name])
        ]
        blobs = self._blobs.read(list(self._reads))
        learn_specs(blobs.values())
        for blob, spec in self._reads.items():
            inputs.append(self._checked(f"the blob {quoted(blob)}", spec, blobs[blob]))
        outputs = iter(
            apply_many("outboard.Call", len(self._body.outputs), *inputs, body=self._body)
        )
        leaves, structure = trees.flatten(self._results)
        results = [next(outputs) if isinstance(leaf, pb.Tree) else leaf for leaf in leaves]
        for blob in self._writes:
            self._blobs[blob] = next(outputs)
        return trees.unflatten(structure, iter(results))

    def _operands(self, name: str, expected: Any, given: Any) -> Iterator[Any]:
        if isinstance(expected, pb.Tree):
            is_float = expected.HasField("weak_float")
            if is_float and type(given) is int:
                given = float(given)
            yield self._checked(name, None if is_float else expected.tensor, given)
        elif _are_both(dict, expected, given) and given.keys() == expected.keys():
            for key in expected:
                yield from self._operands(f"{name}[{key!r}]", expected[key], given[key])
        elif _are_both(tuple | list, expected, given) and len(given) == len(expected):
            for position, pair in enumerate(zip(expected, given, strict=True)):
                yield from self._operands(f"{name}[{position}]", *pair)
        elif type(given) is not type(expected) or isinstance(given, dict | tuple | list):
            raise self._misuse(f"was saved for another kind of {name}")
        elif given != expected:
            raise self._misuse(f"was saved for {name}={expected!r}, not {given!r}")

    def _checked(self, name: str, message: graph_pb2.TensorSpec | None, given: Any) -> Any:
        tensor = given if isinstance(given, Tensor) else apply("outboard.Read", given)
        dtype, shape = wire.decode_spec(message) if message else (tensor.dtype, ())
        fits = tensor.shape == shape if self._is_exact else tensor.ndim == len(shape)
        if not fits or tensor.dtype != dtype:
            got = f"{tensor.dtype}{list(tensor.shape)}"
            is_fixed = self._is_exact and (tensor.dtype, tensor.ndim) == (dtype, len(shape))
            why = ". Its lengths are fixed, as it or a layer in it read a shape" if is_fixed else ""
            raise self._misuse(f"was saved for {name} as {dtype}{list(shape)}, not {got}{why}")
        return given

    def _misuse(self, cause: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"the function {quoted(self.name)} {cause}")


class Handle:
    """The body of a loaded `Function`. Each time it is traced, it asks for the latest version."""

    def __init__(self, blobs: Blobs, name: str) -> None:
        self.__name__ = name
        self._remote = blobs.remote
        self._blobs = blobs
        self._last_seen = self._fetch(None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        name = self.__name__
        self._last_seen = function = self._fetch(self._last_seen)
        for model, version in function.assumed_models.items():
            if not self._has_model(model, version):
                raise StaleGraphError(
                    f"the function {quoted(name)} was saved with the graph of the model "
                    f"{quoted(model)}, which has been replaced by another; save the function again"
                )
        if (trace := current_trace()) and trace.remote.is_same(self._remote):
            trace.assumed_functions.setdefault(name, function.version)
            trace.assumed_models = function.assumed_models | trace.assumed_models
            if trace.body is self:  # Within another function, that one's setting applies.
                trace.tf32 = function.tf32
        elif trace and function.names_blobs:
            raise TracingError(
                f"the function {quoted(name)} can be called only in its own workspace, since it "
                f"would use the blobs of {quoted(trace.remote.name)} in place of its own"
            )
        elif trace:
            for model, version in function.assumed_models.items():
                trace.foreign_models.setdefault((self._remote, model), version.hex())
        return function(*args, **kwargs)

    @property
    def parameters(self) -> list[str]:
        """Their names in the version that was seen last. None of them has a default."""
        return list(self._last_seen._arguments)

    def _fetch(self, known: LoadedFunction | None) -> LoadedFunction:
        """Download the function, or return `known` if the function still has that version."""
        name = limits.check_name(self.__name__, "function")
        request = pb.FunctionName(name=name, known_version=known.version if known else b"")
        read = partial(transfers.download_graph, quoted(name))
        header, graph = self._remote.download(FunctionsStub, "LoadFunction", request, read)
        if known and known.version == header.version:
            return known
        return LoadedFunction(name, header, graph, self._blobs)

    def _has_model(self, name: str, version: bytes) -> bool:
        request = GetModelRequest(name=name, known_version=version)
        read = partial(transfers.download_graph, quoted(name))
        return self._remote.download(ModelsStub, "GetModel", request, read)[0].version == version


def _are_both(kind: Any, a: Any, b: Any) -> bool:
    return isinstance(a, kind) and isinstance(b, kind)


def _names_in(graph: graphs.Graph) -> Iterator[str]:
    yield from (*(name for name, _ in graph.inputs), *graph.outputs)
    for node in graph.nodes:
        yield from (*node.inputs, *node.outputs)
        for subgraph in node.subgraphs:
            yield from _names_in(subgraph)


def _local(blob: str) -> str:
    return f"blob {blob}"[-limits.MAX_NAME_LENGTH :]


def _as_locals(names: Sequence[str]) -> list[str]:
    return [_local(name[1:]) if name.startswith(wire.BLOB_PREFIX) else name for name in names]
