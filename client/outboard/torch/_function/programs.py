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
from outboard.torch._function import slots, trees
from outboard.torch._function.calls import Call
from outboard.torch._function.capture import cannot_follow
from outboard.torch._function.recording import Computed, Given, Output, Recording, Template
from outboard.torch._function.slots import Grad, Item, Slot
from outboard.torch._lazy import box
from outboard.torch._lazy.graphs import Speller
from outboard.torch._lazy.values import Blob, Storage
from outboard.torch._tensors.tensor import RemoteTensor
from outboard_protocol import graph as graphs
from outboard_protocol import wire
from outboard_protocol.errors import Error
from outboard_protocol.graph import Graph, Input, Node


class Loop:
    """A recording whose calls follow each other, with all its tensors in fixed storages.

    Making one raises TracingError if a call needs Python for more than numbers.
    """

    def __init__(self, recording: Recording, call: Call, keeps_grads: bool) -> None:
        if (inputs := recording.inputs_for(call)) is None:
            raise cannot_follow("repeat on the server if its next call needs another recording")
        self.recording, self.arity = recording, len(call.inputs)
        self.rebound: dict[Slot, Template] = {}
        self._carried: dict[int, RemoteTensor] = {}  # by the output that each takes
        if any(position < self.arity for position in recording.written_inputs):
            raise cannot_follow("repeat on the server if it writes to an argument")
        if any(template.outputs for _, template in recording.deferred):
            raise cannot_follow("repeat on the server if its scheduler needs a step's result")
        for slot, template in recording.rebound.items():
            if isinstance(slot, Grad) and isinstance(slot.owner, int):
                raise cannot_follow("repeat on the server if it gives an argument a gradient")
            if keeps_grads or slot in recording.reads:
                self._require_steady(slot, template, inputs)
                self.rebound[slot] = template
        for slot, template in self.rebound.items():
            leaves, structure, _ = slots.take_apart(slot.get(()))
            for index, leaf in enumerate(template.leaves):
                if type(leaf) is Output:  # The program may still have the tensor that was there.
                    leaves[index] = self._carried[leaf.number] = leaves[index].detach().clone()
            slot.set((), trees.unflatten(structure, iter(leaves)))

        inputs = recording.inputs_for(call) or []
        if not all(map(_is_whole, inputs[self.arity :])):
            raise cannot_follow("repeat on the server while it has state on the CPU or in a view")
        # These are the slots' tensors, by their positions among the inputs.
        self.storages = {
            k: x._storage
            for k, x in enumerate(inputs)
            if k >= self.arity and isinstance(x, RemoteTensor)
        }
        self.numbers = [k for k in recording.used if k >= self.arity and k not in self.storages]
        written = [*recording.written_state, *[self.storages[k] for k in recording.written_inputs]]
        # For each storage that a step writes, this has the index of the fragment's output.
        self.written = {storage: index for index, storage in enumerate(written)}
        self.written |= {x._storage: len(written) + k for k, x in self._carried.items()}
        self.state = list(dict.fromkeys([*self.written, *recording.state, *self.storages.values()]))

    @property
    def changes_numbers(self) -> bool:
        leaves = (leaf for template in self.rebound.values() for leaf in template.leaves)
        return bool(self.recording.deferred) or any(isinstance(x, Computed | Given) for x in leaves)

    def advance(self, inputs: list[Any]) -> None:
        """Do in Python what a step does there."""
        rebound: dict[Slot, Template] = {
            slot: x for slot, x in self.rebound.items() if isinstance(slot, Item)
        }
        self.recording.advance(inputs, self._carried, rebound)

    def _require_steady(self, slot: Slot, template: Template, inputs: list[Any]) -> None:
        """Raise unless a call leaves the slot with what the next call needs to find there."""
        leaves, structure, descriptions = slots.take_apart(slot.get(()))

        def is_alike(new: Any, old: Any, description: Any) -> bool:
            if type(new) is Output:
                form = self.recording.forms[new.number]
                is_tensor = isinstance(old, RemoteTensor) and not old.requires_grad
                return is_tensor and not form.is_on_cpu and form.layout == description.layout
            if type(new) is Given and isinstance(old, torch.Tensor):
                return new.position >= self.arity and inputs[new.position] is old
            if isinstance(new, Given | Computed):
                return description in (int, float)
            return slots.take_apart(new)[2] == (description,)

        are_alike = map(is_alike, template.leaves, leaves, descriptions)
        if structure != template.structure or not all(are_alike):
            raise cannot_follow(
                f"repeat on the server while a call puts something else in {slot.name}; if "
                "only the first call does, make that call before"
            )


def _is_whole(x: Any) -> bool:
    if isinstance(x, RemoteTensor):
        return x._layout == x._storage.layout and not x._offset
    return not isinstance(x, torch.Tensor)


class Program:
    """Spells out a recording. The graph's inputs are in the order in which they are added."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.graph = Graph()
        self.speller = Speller(self.graph)
        self.blobs: dict[str, wire.TensorSpec] = {}
        self._names: dict[Storage, str] = {}

    def feed(self, weakness: wire.Weakness = wire.Weakness.NONE) -> str:
        name = f"{wire.UNNAMED_PREFIX}input{len(self.graph.inputs)}"
        self.graph.inputs.append(Input(name, weakness))
        return name

    def constant(self, contents: Any) -> str:
        return self.speller.add("onnx.Constant", [], {"value": np.asarray(contents)})[0]

    def read_blob(self, blob: Blob) -> str:
        self.blobs[blob.name] = blob.spec
        return self.speller.add("outboard.Read", [wire.BLOB_PREFIX + blob.name], {})[0]

    def assign(self, blob: Blob, name: str) -> None:
        self.graph.nodes.append(
            Node("outboard", "Assign", [name], [wire.BLOB_PREFIX + blob.name], {})
        )

    def add_state(self, storages: Collection[Storage]) -> list[np.ndarray | Held]:
        """Read each storage from its blob or from a new input. Return those inputs' values."""
        inputs = []
        for storage in storages:
            assert storage.value
            if isinstance(place := storage.value.place, Error):
                raise place
            if isinstance(place, Blob):
                self._names[storage] = self.read_blob(place)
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
                self.assign(storage.blob, outputs[index])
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
        tf32 = torch.get_float32_matmul_precision() != "highest"
        encoded = graphs.encode(self.graph, self.blobs, tf32=tf32)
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
            blob_specs=self.blobs,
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
