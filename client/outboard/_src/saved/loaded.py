"""One version of a saved graph, as a Python function again."""

from collections.abc import Iterator, Sequence
from typing import Any

from outboard._src.blobs import Blobs
from outboard._src.saved.interface import decode_tree
from outboard._src.tensor import Tensor, apply, apply_many
from outboard._src.tracing import trees
from outboard_protocol import graph as graphs
from outboard_protocol import limits, wire
from outboard_protocol.errors import InvalidArgumentError, quoted
from outboard_protocol.graph import EncodedGraph, Input
from outboard_protocol.v1 import functions_pb2 as pb
from outboard_protocol.v1 import graph_pb2


class LoadedFunction:
    """Calls the graph with blobs as further inputs and outputs, so that it nests in any trace."""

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

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._arguments, args, strict=False)) | kwargs
        if (
            len(args) + len(kwargs) != len(self._arguments)
            or given.keys() != self._arguments.keys()
        ):
            raise self._misuse(f"takes ({', '.join(self._arguments)})")
        inputs = [
            operand
            for name, expected in self._arguments.items()
            for operand in self._operands(name, expected, given[name])
        ]
        for blob, spec in self._reads.items():
            inputs.append(self._checked(f"the blob {quoted(blob)}", spec, self._blobs[blob]))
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
        elif (
            isinstance(expected, dict)
            and isinstance(given, dict)
            and given.keys() == expected.keys()
        ):
            for key in expected:
                yield from self._operands(f"{name}[{key!r}]", expected[key], given[key])
        elif (
            isinstance(expected, tuple | list)
            and isinstance(given, tuple | list)
            and len(given) == len(expected)
        ):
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
            raise self._misuse(f"was saved for {name} as {dtype}{list(shape)}, not {got}")
        return given

    def _misuse(self, cause: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"the function {quoted(self.name)} {cause}")


def _local(blob: str) -> str:
    return f"blob {blob}"[-limits.MAX_NAME_LENGTH :]


def _as_locals(names: Sequence[str]) -> list[str]:
    return [_local(name[1:]) if name.startswith(wire.BLOB_PREFIX) else name for name in names]
