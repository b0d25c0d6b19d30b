"""A recording as a graph of its own, for the server to run without the device's record."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from outboard._src.tensor import Tensor
from outboard._src.trace_cache.cache import TraceCache, Traced
from outboard._src.trace_cache.calls import TraceKey
from outboard._src.tracing import trees as plain_trees
from outboard._src.tracing.assumptions import Assumptions
from outboard._src.transport.remote_graph import RemoteGraph
from outboard._src.transport.session import Held
from outboard.torch._function.loops import Loop
from outboard.torch._function.recording import Recording
from outboard.torch._function.templates import Output, Template
from outboard.torch._lazy import box, sending
from outboard.torch._lazy.graphs import Speller, allows_tf32
from outboard.torch._lazy.values import Blob, Storage, Value
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import RemoteTensor, empty
from outboard_protocol import graph as graphs
from outboard_protocol import wire
from outboard_protocol.errors import Error
from outboard_protocol.graph import Graph, Input


def as_feeds(inputs: Sequence[Any]) -> tuple[list[Any], list[np.ndarray | Held]]:
    """Return copies of a call's inputs, and the same as a step takes them."""
    copies = list(map(_copy, inputs))
    values = {k: access.read(x) for k, x in enumerate(copies) if isinstance(x, RemoteTensor)}
    if any(value.place is None for value in values.values()):
        sending.send()
    places = [
        values.get(k) or (access.from_cpu(x) if torch.is_tensor(x) else Value(np.array(x)))
        for k, x in enumerate(copies)
    ]
    return copies, [value.place for value in places]  # type: ignore[misc]


def _copy(x: Any) -> Any:
    if isinstance(x, RemoteTensor) and isinstance(place := access.read(x).place, np.ndarray):
        access.write(copy := empty(x._layout), Value(place))
        return copy
    return x.detach().clone() if isinstance(x, torch.Tensor) else x


class Program:
    """Spells out a recording. The graph's inputs are in the order in which they are added."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.graph = Graph()
        self.speller = Speller(self.graph)
        self._names: dict[Storage, str] = {}

    def feed(self, weakness: wire.Weakness = wire.Weakness.NONE) -> str:
        name = f"{wire.UNNAMED_PREFIX}input{len(self.graph.inputs)}"
        self.graph.inputs.append(Input(name, weakness))
        return name

    def constant(self, contents: Any) -> str:
        return self.speller.add("onnx.Constant", [], {"value": np.asarray(contents)})[0]

    def add_state(self, storages: Collection[Storage]) -> list[np.ndarray | Held]:
        """Read each storage from its blob or from a new input. Return those inputs' values."""
        inputs = []
        for storage in storages:
            assert storage.value
            if isinstance(place := storage.value.place, Error):
                raise place
            if isinstance(place, Blob):
                self._names[storage] = self.speller.read(place)
            else:
                self._names[storage] = self.feed()
                inputs.append(place)
        return inputs  # type: ignore[return-value]

    def step(
        self, inputs: Mapping[int, str | Storage], written: Mapping[Storage, int]
    ) -> list[str]:
        """Add the step, with these inputs by position, and return the names of its forms' outputs.

        A written storage is assigned to its blob if it has one, and is otherwise an output.
        """
        recording, (_, skeleton, numbers) = self._recording, self._recording.fragment
        operands = [*[inputs[position] for position in recording.used], *recording.state]
        names = [x if isinstance(x, str) else self._names[x] for x in operands]
        outputs = self.speller.spell(skeleton, names, numbers, {})
        for storage, index in written.items():
            if storage.blob:
                self.speller.assign(storage.blob, outputs[index])
            else:
                self.graph.outputs.append(outputs[index])
        return outputs[len(outputs) - len(recording.forms) :]

    def step_of(self, loop: Loop, inputs: Mapping[int, str]) -> list[str]:
        """Add a loop's step, and return the names of the outputs that make its result."""
        outputs = self.step({**inputs, **loop.storages}, loop.written)
        return [outputs[number] for number in self._recording.result.outputs]

    def finish(
        self, outputs: Sequence[str], result: Template | None = None, key: Any = None
    ) -> Traced:
        """Return the program as `ws.function` keeps its own. By default its result is a tuple."""
        self.graph.outputs += outputs
        encoded = graphs.encode(self.graph, self.speller.blobs, tf32=allows_tf32())
        leaves, structure = plain_trees.flatten((Tensor,) * len(self.graph.outputs))
        if result:
            leaves = [Tensor if type(leaf) is Output else leaf for leaf in result.leaves]
            structure = result.structure
        return Traced(
            key=key,
            encoded=encoded,
            graph=RemoteGraph(box.workspace()._remote, lambda: encoded),
            enclosed=[],
            assumptions=Assumptions(has_read_shapes=True),
            structure=structure,
            leaves=leaves,
            guards=[],
            blob_specs=self.speller.blobs,
            blobs_behind=frozenset(),
        )


class Only(TraceCache):
    """Gives one program for every call."""

    def __init__(self, traced: Traced) -> None:
        self.remote, self._traced = box.workspace()._remote, traced

    def find(self, key: TraceKey, refused: Collection[Traced] = ()) -> Traced:
        return self._traced

    def recover(self, key: TraceKey, error: Error) -> bool:
        return False
