"""What is kept of a step: one fragment, when it applies, and what becomes of its outputs."""

import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from outboard._src.tracing.trees import Structure
from outboard._src.transport import outcomes
from outboard.torch._function import slots, spares, trees
from outboard.torch._function.calls import Call
from outboard.torch._function.capture import cannot_follow
from outboard.torch._function.guards import Condition, Guard
from outboard.torch._function.slots import Grad, Slot
from outboard.torch._function.templates import Form, Template
from outboard.torch._function.training import TrainingFlags
from outboard.torch._lazy import dtypes, failures, record, sending
from outboard.torch._lazy.fragments import Fragment, Instruction, Operand
from outboard.torch._lazy.values import Storage, Value
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import RemoteTensor
from outboard_protocol.errors import CancelledError, Error

# An argument of up to this size is sent at each call. Keeping it would take another graph.
_MAX_FED_BYTES = 1 << 20


@dataclass(eq=False)
class Recording:
    """A call's *inputs* are the tensors and numbers among its arguments, and then in its slots."""

    # When it applies
    reads: dict[Slot, tuple[Structure, tuple[Hashable, ...]]]
    guards: list[Guard]
    conditions: list[Condition]
    has_guessed: bool  # If so, the server has the last word.
    is_reusable: bool  # If not, it serves only the call that made it.
    training: TrainingFlags
    differentiated: list[Grad]  # the leaves that backward reaches, if an argument is among them
    # The fragment takes the `used` inputs and the `state`. It gives the new values of the
    # `written_state` and of the `written_inputs`, and then an output for each of the `forms`.
    fragment: Fragment
    used: list[int]
    state: dict[Storage, str]  # Each has a name, if a module has given it one.
    written_state: list[Storage]
    written_inputs: list[int]
    forms: list[Form]
    # What a call does in Python
    result: Template
    rebound: dict[Slot, Template]
    edited: dict[int, Template]  # the containers among the arguments, by their order
    deferred: list[tuple[Any, Template]]  # each scheduler that steps, with the arguments for that
    versioned: list[torch.Tensor]  # Autograd must learn that these have been written.
    kept: list[Any]  # These are known by their ids.

    def inputs_for(self, call: Call) -> list[Any] | None:
        """Return the call's inputs, or None if those do not suit this recording."""
        inputs = call.inputs
        for slot, (structure, descriptions) in self.reads.items():
            leaves, *found = slots.take_apart(slot.get(inputs))
            if found != [structure, descriptions]:
                return None
            inputs += [
                x for x, kind in zip(leaves, descriptions, strict=True) if trees.varies(kind)
            ]
        return inputs if all(x.holds(inputs) for x in self.conditions) else None

    def broken_guard(self) -> Guard | None:
        return next((guard for guard in self.guards if not guard.holds()), None)

    def run(self, call: Call, inputs: list[Any], is_first: bool = False) -> Any:
        """Take the step in one round trip, all or nothing, and return its result."""
        self.require_no_aliases(inputs)
        if record.main.error:  # An earlier operator has failed, and this raises its error.
            sending.send()
        outputs: dict[int, Any] = spares.for_gradients(self._replaced_gradients, is_first)
        operands = _operands([inputs[position] for position in self.used])
        operands += [storage.value for storage in self.state]  # type: ignore[misc]
        values = iter(record.add(self.fragment, operands))
        instruction = record.main.instructions[-1]
        for storage in self.written_state:
            storage.assign(next(values))
        on_cpu: dict[int, Value] = {}
        for position in self.written_inputs:
            if isinstance(inputs[position], RemoteTensor):
                access.write(inputs[position], next(values))
            else:
                on_cpu[position] = next(values)
        fetched: dict[int, Value] = {}
        wanted = self.result.outputs if call.fetches_result else ()
        for number, (form, value) in enumerate(zip(self.forms, values, strict=True)):
            if form.is_on_cpu or number in wanted:
                fetched[number] = value
            elif number in outputs:
                outputs[number]._storage.assign(value)
            else:
                outputs[number] = form.from_value(value)
        try:
            arrays = iter(sending.send([*on_cpu.values(), *fetched.values()]))
        except BaseException as error:
            if _has_run(instruction):  # The error is another operator's, or Ctrl-C came late.
                with contextlib.suppress(KeyError):  # What was to be fetched is lost.
                    self._finish(call, inputs, outputs)
                _raise_as_late(error)
            raise
        for position in on_cpu:
            inputs[position].detach().copy_(dtypes.as_cpu_tensor(next(arrays)))
        outputs |= {number: self.forms[number].from_array(next(arrays)) for number in fetched}
        self._finish(call, inputs, outputs)
        return self.result.build(inputs, outputs)

    def result_from(self, arrays: Sequence[np.ndarray]) -> Any:
        """Return a step's result, given an array for each of `result.outputs`."""
        pairs = zip(self.result.outputs, arrays, strict=True)
        return self.result.build((), {k: self.forms[k].from_array(array) for k, array in pairs})

    def require_no_aliases(self, inputs: Sequence[Any]) -> None:
        """Raise if the inputs are tied to other tensors in a way that their stand-ins were not."""
        memories = [_memory_of(x) for x in inputs]
        written = [memories[position] for position in self.written_inputs]
        is_shared = any(memories.count(x) > 1 or x in self.state for x in written if x)
        if is_shared or not set(memories).isdisjoint(self.written_state):
            raise cannot_follow(
                "write to memory that an argument shares with another tensor that the step uses; "
                "pass a clone"
            )
        leaves = [slot.tensor(inputs) for slot in self.differentiated]
        arguments = [slot.tensor(inputs) for slot in self.differentiated if slot.is_of_argument]
        if len(set(map(id, leaves))) < len(leaves) or any(map(_has_hooks, arguments)):
            raise cannot_follow(
                "find the gradient of an argument that has hooks, or that the step also reaches "
                "in another way; let the step take that tensor from its enclosing scope alone"
            )

    @functools.cached_property
    def _replaced_gradients(self) -> dict[int, spares.Replaced]:
        """These are by the numbers of their outputs."""
        replaced, returned = {}, set(self.result.outputs)
        for slot, template in self.rebound.items():
            if not isinstance(slot, Grad) or slot.is_of_argument or slot in self.reads:
                continue
            for number in set(template.outputs) - returned:
                layout, is_on_cpu, requires_grad = self.forms[number]
                if layout and not (is_on_cpu or requires_grad):
                    replaced[number] = spares.Replaced(slot.tensor(()), layout)
        return replaced

    def _finish(self, call: Call, inputs: list[Any], outputs: Mapping[int, Any]) -> None:
        """Do in Python what the step would have done."""
        written = [inputs[position] for position in self.written_inputs]
        torch.autograd.graph.increment_version(self.versioned + written)
        containers = list(trees.containers(call.arguments)) if self.edited else []
        for index, template in self.edited.items():
            container, contents = containers[index], template.build(inputs, outputs)
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        self.advance(inputs, outputs, self.rebound)

    def advance(self, inputs: list[Any], outputs: Any, rebound: Mapping[Slot, Template]) -> None:
        for slot, template in rebound.items():
            slot.set(inputs, template.build(inputs, outputs))
        for scheduler, template in self.deferred:
            args, kwargs = template.build(inputs, outputs)
            scheduler.step(*args, **kwargs)


def _memory_of(x: Any) -> Storage | int | None:
    if isinstance(x, RemoteTensor):
        return x._storage
    return x.untyped_storage().data_ptr() if isinstance(x, torch.Tensor) else None


def _has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def _operands(inputs: list[Any]) -> list[Operand]:
    operands = list(map(operand_of, inputs))
    small = {x for x in operands if type(x) is Value and is_small_upload(x.place)}
    fed = {value: Value(value.place) for value in small}  # No storage has these, so none is kept.
    return [fed.get(x, x) if type(x) is Value else x for x in operands]


def is_small_upload(place: object) -> bool:
    return isinstance(place, np.ndarray) and place.nbytes <= _MAX_FED_BYTES


def operand_of(x: Any) -> Operand:
    if isinstance(x, torch.Tensor):
        return access.read(x) if isinstance(x, RemoteTensor) else access.from_cpu(x)
    return float(x) if isinstance(x, float) else int(x)


def _has_run(instruction: Instruction) -> bool:
    """Return whether it has, after a failed send. If it is still to run, take it off the record."""
    pending = record.main
    for index, other in enumerate(pending.instructions):
        if other is instruction:
            failures.undo({index}, CancelledError(f"the call at {instruction.line} failed"))
            break
    return not any(isinstance(value.place, Error) for value in instruction.results)


@outcomes.reporting
def _raise_as_late(error: BaseException) -> None:
    """Raise an error, which then says that the call took effect all the same."""
    outcomes.note_effect()
    raise error
