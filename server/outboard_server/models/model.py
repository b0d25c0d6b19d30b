"""What a workspace keeps of a loaded model, beside its blobs."""

from dataclasses import dataclass

from outboard.graph import EncodedGraph
from outboard.v1.models_pb2 import ModelDescription


@dataclass(frozen=True)
class Model:
    description: ModelDescription
    graph: EncodedGraph  # takes the model's inputs, and then its blobs
    skeleton: bytes  # the ModelProto, in which a weight has a blob's name in place of data
