"""Spells out a skeleton as a graph for the server."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from outboard.torch._lazy.fragments import SIZES, Length, Number, Skeleton
from outboard.torch._lazy.values import Blob
from outboard_protocol import wire
from outboard_protocol.errors import quoted
from outboard_protocol.graph import Graph, Node


def allows_tf32() -> bool:
    """Every way to allow it sets this, whereas the older getter raises after the newer setter."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


class Speller:
    """Appends nodes to a graph. Equal constants are made once."""

    def __init__(self, graph: Graph) -> None:
        self.blobs: dict[str, wire.TensorSpec] = {}  # It reads these of the graph's own workspace.
        self._graph = graph
        self._names = (f"{wire.UNNAMED_PREFIX}{number}" for number in itertools.count())
        self._constants: dict[str, str] = {}

    def spell(
        self,
        skeleton: Skeleton,
        inputs: Sequence[str],
        numbers: Sequence[Number],
        arguments: Mapping[int, str],
    ) -> list[str]:
        """Return the outputs' names. `arguments` names the numbers that vary, by position."""
        known: list[Any] = [*inputs, *(arguments.get(k, n) for k, n in enumerate(numbers))]
        for operator, positions, count, attributes, source in skeleton.steps:
            operands = ["" if k is None else known[k] for k in positions]
            if operator == SIZES:
                known.append(self._sizes(operands))
            else:
                names = list(map(self._name_of, operands))
                known += self.add(operator, names, dict(attributes), count, source)
        return [self._name_of(known[k]) for k in skeleton.outputs]

    def number_from(self, feed: str, kind: type) -> str:
        """Return the name of the number that an argument brings."""
        return self.add("outboard.Length", [feed], {"axis": 0})[0] if kind is Length else feed

    def read(self, blob: Blob) -> str:
        if not blob.workspace:
            self.blobs[blob.name] = blob.spec
            return self.add("outboard.Read", [wire.BLOB_PREFIX + blob.name], {})[0]
        read = self.add(
            "outboard.ReadForeign", [], {"workspace": blob.workspace, "blob": blob.name}
        )
        spec = {"dtype": blob.spec.dtype, "shape": blob.spec.shape}
        self.add("outboard.AssumeSpec", read, spec, 0, f"the blob {quoted(blob.name)}")
        return read[0]

    def assign(self, blob: Blob, name: str) -> None:
        target = wire.BLOB_PREFIX + blob.name
        self._graph.nodes.append(Node("outboard", "Assign", [name], [target], {}))

    def add(
        self,
        operator: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        count: int = 1,
        source: str = "",
    ) -> list[str]:
        outputs = list(itertools.islice(self._names, count))
        domain, _, name = operator.partition(".")
        self._graph.nodes.append(Node(domain, name, inputs, outputs, attributes, source))
        return outputs

    def _sizes(self, lengths: list[str | int]) -> str:
        if not any(isinstance(length, str) for length in lengths):
            return self._constant(lengths, np.int64)
        parts = [
            self.add("onnx.Unsqueeze@12", [length], {"axes": [0]})[0]
            if isinstance(length, str)
            else self._constant([length])
            for length in lengths
        ]
        return self.add("onnx.Concat", parts, {"axis": 0})[0]

    def _name_of(self, operand: str | Number) -> str:
        return operand if isinstance(operand, str) else self._constant(operand)

    def _constant(self, contents: Any, dtype: type | None = None) -> str:
        if (key := repr(contents)) not in self._constants:
            value = np.array(contents, dtype)
            self._constants[key] = self.add("onnx.Constant", [], {"value": value})[0]
        return self._constants[key]
