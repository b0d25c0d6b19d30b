"""What a workspace keeps of a loaded model, beside its blobs."""

import functools
from dataclasses import dataclass

from outboard_protocol.graph import EncodedGraph
from outboard_protocol.v1.models_pb2 import ModelDescription
from outboard_server.compiler.graph.digests import digest_of


@dataclass(frozen=True, eq=False)
class Model:
    description: ModelDescription
    graph: EncodedGraph  # Its inputs are the model's inputs, and then its blobs.
    skeleton: bytes  # the ModelProto, in which a weight has a blob's name in place of data

    @property
    def nbytes(self) -> int:
        serialized, constants = self.graph
        return len(self.skeleton) + len(serialized) + sum(array.nbytes for array in constants)

    @functools.cached_property
    def version(self) -> bytes:
        """A digest of all that a caller copies into its own graph, so not of the blobs' values."""
        interface = ModelDescription()
        interface.CopyFrom(self.description)
        for field in ("file_digest", "external_digest", "external"):
            interface.ClearField(field)
        serialized, constants = self.graph
        return digest_of(interface.SerializeToString(deterministic=True) + serialized, constants)
