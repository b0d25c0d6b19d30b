"""Calls that follow each other on the server, and what Python does for them meanwhile."""

from typing import Any

import torch

from outboard._src.tracing.guards import is_same
from outboard.torch._function import slots, trees
from outboard.torch._function.calls import Call
from outboard.torch._function.capture import cannot_follow
from outboard.torch._function.recording import Recording
from outboard.torch._function.slots import Item, Slot
from outboard.torch._function.templates import Computed, Given, Output, Template
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import RemoteTensor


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
            if slot.is_of_argument:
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
        return access.is_whole(x)
    return not isinstance(x, torch.Tensor)


class Settings:
    """What a recording's slots and schedulers hold at one moment."""

    def __init__(self, recording: Recording) -> None:
        self._slots = {slot: slot.get(()) for slot in recording.reads if isinstance(slot, Item)}
        schedulers = [scheduler for scheduler, _ in recording.deferred]
        for scheduler in schedulers:
            schedulers += getattr(scheduler, "_schedulers", ())
        dicts = [x for each in schedulers for x in (vars(each), *each.optimizer.param_groups)]
        self._dicts = [(x, x.copy()) for x in dicts]

    def restore(self) -> None:
        for slot, contents in self._slots.items():
            slot.set((), contents)
        for items, before in self._dicts:
            items.update(before)

    def numbers(self) -> list[Any]:
        leaves = trees.flatten(list(self._slots.values()))[0]
        return [id(x) if isinstance(x, torch.Tensor) else x for x in leaves]

    def are_current(self) -> bool:
        """Whether the schedulers and their optimizers are still as they were."""
        pairs = ((now.get(key), x) for now, seen in self._dicts for key, x in seen.items())
        return all(is_same(*pair) for pair in pairs)
