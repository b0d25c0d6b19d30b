"""Imports an ONNX file as a graph and its weights."""

import hashlib
import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from outboard_protocol import graph as graphs
from outboard_protocol import limits, wire
from outboard_protocol.errors import InvalidArgumentError, quoted
from outboard_protocol.graph import Graph, Input, Node
from outboard_protocol.v1.models_pb2 import ExternalRange, ModelDescription
from outboard_server.compiler.decoding import decode_module
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.onnx import packed, tensors
from outboard_server.compiler.onnx.exporter_fixes import fix_export
from outboard_server.compiler.onnx.gradient_notes import read_gradient_notes
from outboard_server.compiler.onnx.model import Model
from outboard_server.compiler.onnx.obstacles import obstacle_to_inference, obstacle_to_training
from outboard_server.compiler.onnx.parameters import find_parameters
from outboard_server.compiler.onnx.parsing import describe_port, parse
from outboard_server.compiler.onnx.pytorch import ExportRecord
from outboard_server.compiler.onnx.quantized import pass_gradients_through
from outboard_server.compiler.onnx.running_statistics import track_statistics
from outboard_server.compiler.onnx.tensors import SMALL_BYTES, Location
from outboard_server.compiler.onnx.translation import translate
from outboard_server.compiler.onnx.tying import tie
from outboard_server.compiler.onnx.untying import untie
from outboard_server.compiler.onnx.weights import Weights

_IN_FILE = ""  # the path of data that was taken out of the ONNX file itself
_CONVERSIONS = 3  # how many copies are made of data that is stored as numbers, and not as bytes


class Import:
    """An import in two stages, so that a model is refused before its external data is sent.

    The meter counts all that it takes beside the file and the external data. After a step has
    failed, the import is of no further use.
    """

    def __init__(self, name: str, file: np.ndarray, meter: Meter) -> None:
        """Translate the model. `external` then lists the other data that `finish` needs."""
        self._name = name
        self._file = file
        self._meter = meter
        self._digest = self._digest_of([file])
        self._data: dict[Location, np.ndarray] = {}
        self._proto, weights = parse(file, meter)
        self.external = self._set_data_aside(weights)
        self._record = ExportRecord(self._proto)
        fix_export(self._proto, self._record, meter)
        untie(self._proto.graph, self._record, meter)
        self._translate()

    def finish(self, external: Sequence[np.ndarray]) -> tuple[Model, dict[str, np.ndarray]]:
        """Return the model, and its blobs by name."""
        self._data.update(zip(self.external, external, strict=True))
        self._meter.take(self._bytes_to_copy())
        if tie(self._proto.graph, self._record, self._array):
            self._translate()
        self._description.external_digest = self._digest_of(external)
        body, stored, nodes = self._translation
        given: set[int] = set()
        for node, name, value in self._translation.tensor_attributes():
            node.attributes[name] = self._own_array(value, given)  # type: ignore[index]

        arrays = {
            name: packed.as_in_blob(tensor, self._own_array(tensor, given), self._meter)
            for name, (_, tensor, _) in stored.items()
        }
        parameters = find_parameters(stored, arrays, nodes, self._record)
        pass_gradients_through(body)
        floats = [name for name, array in arrays.items() if "float" in array.dtype.name]
        statistics = track_statistics(body, floats, self._record.is_pytorch)
        parameters -= statistics.keys()
        blobs = self._name_blobs(
            name
            for name in stored
            if name in parameters or name in statistics or arrays[name].nbytes > SMALL_BYTES
        )
        constants = [
            Node("onnx", "Constant", [], [name], {"value": array})
            for name, array in arrays.items()
            if name not in blobs
        ]
        graph = graphs.encode(
            Graph([*body.inputs, *map(Input, blobs)], constants + body.nodes, body.outputs)
        )
        decode_module(*graph, self._meter)

        self._description.blobs.extend(blobs.values())
        self._description.parameters.extend(blobs[name] for name in blobs if name in parameters)
        for name, is_on in statistics.items():
            self._description.training.statistics.add(blob=blobs[name], is_updated_by_default=is_on)
        model = Model(self._description, graph, self._skeleton(blobs))
        return model, {blob: arrays[name] for name, blob in blobs.items()}

    def _translate(self) -> None:
        """Translate the graph, and describe as much of the model as needs none of its data."""
        graph = self._proto.graph
        notes = read_gradient_notes(graph, self._record)
        self._translation = translate(self._proto, notes, self._meter)
        body, stored, nodes = self._translation
        packed.tell_readers(
            {name: item.tensor for name, item in stored.items()}, nodes, body.outputs
        )
        # The graph's own initializers are translated first, before any of a subgraph.
        named = (tensor.name for tensor in graph.initializer if tensor.name)
        defaults = dict(zip(named, stored, strict=False))
        # Before version 4 of the format, every initializer had to be listed as an input.
        optional = [p for p in graph.input if p.name in defaults and self._proto.ir_version >= 4]
        self._description = ModelDescription(
            inputs=[describe_port(port) for port in graph.input if port.name not in defaults],
            optional_inputs=[
                ModelDescription.OptionalInput(port=describe_port(port), value=defaults[port.name])
                for port in optional
            ],
            outputs=map(describe_port, graph.output),
            file_digest=self._digest,
            external=map(as_range, self.external),
            training=ModelDescription.Training(
                obstacle_to_training=obstacle_to_training(graph, self._record, notes),
                obstacle_to_inference=obstacle_to_inference(graph, self._record),
            ),
        )

    def _set_data_aside(self, weights: Weights) -> list[Location]:
        """Move large tensors out of the proto, to make it cheap to copy. Return external ones."""
        external = set()
        for number, tensor in enumerate(tensors.tensors_in(self._proto)):
            self._meter.yield_point()
            if tensors.is_external(tensor):
                external.add(location := tensors.location_of(tensor))
                if location.path == _IN_FILE:
                    raise InvalidArgumentError(f"{quoted(tensor.name)} names no file for its data")
                continue
            del tensor.external_data[:]  # Stray entries must not pass for those of `mark_as_blob`.
            spec, raw_data = tensors.spec_of(tensor), weights.get(tensor.raw_data)
            if spec.nbytes > SMALL_BYTES or raw_data is not None:
                if raw_data is None or spec.dtype == np.bool_:
                    # A shape may lie, but the file has at least a byte for each real element.
                    count = min(math.prod(spec.shape), self._file.size)
                    self._meter.take(_CONVERSIONS * count * spec.dtype.itemsize)
                array = tensors.embedded_data(tensor, raw_data)
                tensors.point_to(tensor, _IN_FILE, number)
                self._data[tensors.location_of(tensor)] = array
        return sorted(external, key=lambda location: (location.path, location.offset))

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        if tensors.is_external(tensor):
            return self._data[tensors.location_of(tensor)]
        return tensors.embedded_data(tensor)

    def _own_array(self, tensor: onnx.TensorProto, given: set[int]) -> np.ndarray:
        """Return a tensor's data in memory of its own, copying it if the file shares it."""
        self._meter.yield_point()
        array = self._array(tensor)
        if tensors.is_external(tensor) and (id(array) in given or self._is_in_file(array)):
            return array.copy()
        given.add(id(array))
        return array

    def _bytes_to_copy(self) -> int:
        """Return how many bytes `_own_array` will copy for all tensors together."""
        used = self._translation.tensors()
        locations = set(map(tensors.location_of, filter(tensors.is_external, used)))
        at_hand = (self._data[location] for location in locations)
        nbytes = sum(tensors.spec_of(tensor).nbytes for tensor in used)
        return nbytes - sum(array.nbytes for array in at_hand if not self._is_in_file(array))

    def _is_in_file(self, array: np.ndarray) -> bool:
        return np.may_share_memory(array, self._file)

    def _name_blobs(self, values: Iterable[str]) -> dict[str, str]:
        """Return a distinct blob name for each value, though subgraphs may repeat a name."""
        blobs: dict[str, str] = {}
        taken: set[str] = set()
        for value in values:
            blob = f"{self._name}/{self._translation.stored[value].name}"
            while blob in taken:
                blob += f"#{len(taken)}"
            taken.add(limits.check_name(blob, "blob"))
            blobs[value] = blob
        return blobs

    def _skeleton(self, blobs: dict[str, str]) -> bytes:
        for value, blob in blobs.items():
            tensors.mark_as_blob(self._translation.stored[value].tensor, blob)
        for tensor in filter(tensors.is_external, tensors.tensors_in(self._proto)):
            self._meter.take(tensors.EMBEDDING_COPIES * self._array(tensor).nbytes)
            tensors.embed(tensor, self._array(tensor).tobytes())
        return self._proto.SerializeToString()

    def _digest_of(self, arrays: Iterable[np.ndarray]) -> bytes:
        digest = hashlib.sha256()
        for chunk in wire.chunks(arrays):
            self._meter.yield_point()
            digest.update(chunk)
        return digest.digest()


def as_range(location: Location) -> ExternalRange:
    return ExternalRange(path=location.path, offset=location.offset, length=location.spec.nbytes)
