"""Runs the record, or its beginning, as one step, and gives its values their new places."""

from collections.abc import Container, Sequence

import numpy as np

from outboard._src.transport import interruptions, outcomes
from outboard._src.transport.remote_graph import StepOptions
from outboard._src.transport.session import Held
from outboard.torch._lazy import box, churn, failures, record, steps
from outboard.torch._lazy.fragments import Instruction, Outline
from outboard.torch._lazy.steps import Ends
from outboard.torch._lazy.values import Value
from outboard_protocol.errors import UnavailableError


def run(wanted: Sequence[Value]) -> list[np.ndarray]:
    """Run the whole record, and return the contents of the wanted values."""
    instructions = record.main.instructions[:]
    outline = Outline(instructions)
    ends = _ends(instructions, outline.inputs)
    ends.fetched.extend(value for value in wanted if value not in ends.fetched)
    arrays = _run(instructions, outline, ends, [])
    return [arrays[value] for value in wanted]


def run_first(count: int, wanted: Sequence[Value]) -> None:
    """Run the first instructions. The server keeps what the others need, and what will be wanted.

    These are only a piece of a step, so they assign no blob, which would leave the blobs torn.
    """
    instructions, rest = record.main.instructions[:count], record.main.instructions[count:]
    outline = Outline(instructions)
    needed = {*wanted, *(x for later in rest for x in later.operands if type(x) is Value)}
    # If the rest fails, its storages go back to the values that it has replaced.
    replaced = {value.previous for later in rest for value in later.results}
    ends = _ends(instructions, outline.inputs, needed, replaced, may_assign=False)
    _run(instructions, outline, ends, rest)


def _run(
    instructions: list[Instruction], outline: Outline, ends: Ends, rest: list[Instruction]
) -> dict[Value, np.ndarray]:
    remote = box.workspace()._remote
    held = remote.session.new_tensors(len(ends.held))
    options = StepOptions(carried=len(ends.carried), fetched=len(ends.fetched))
    graph, inputs, is_new = steps.prepare(remote, instructions, outline, ends)
    if not (rest or record.main.error):  # The pieces of a failed record are no loop's fault.
        churn.note(instructions, outline, ends.outputs, is_new)
    is_interruptible = False

    @outcomes.reporting
    def call() -> list[np.ndarray]:
        nonlocal is_interruptible
        try:
            is_interruptible = True
            return graph.run(inputs, options, hold=held)
        finally:
            is_interruptible = False

    def is_first_signal_in_call() -> bool:
        nonlocal is_interruptible
        was, is_interruptible = is_interruptible, False
        return was

    # Ctrl-C may end the wait. Nothing may end the work that then makes the record agree with it.
    with interruptions.deferred(unless=is_first_signal_in_call):
        try:
            arrays = dict(zip(ends.fetched, call(), strict=True))
        except BaseException as error:
            if effect := outcomes.took_effect(error):
                _settle(ends, held, {}, rest)
            elif effect is None and (ends.carried or ends.assigned):
                _abandon(ends, len(instructions))
            raise
        _settle(ends, held, arrays, rest)
    return arrays


def _ends(
    instructions: list[Instruction],
    inputs: list[Value],
    needed: Container[Value] = (),
    replaced: Container[Value | None] = (),
    may_assign: bool = True,
) -> Ends:
    """Choose what the server keeps: the values of live storages, and any that are `needed`."""
    ends = Ends({}, [], [], {})
    for _, _, results, _ in instructions:
        for value in results:
            storage = value.owner and value.owner()
            if not (storage and (storage.value is value or value in replaced)):
                if value in needed:
                    ends.held.append(value)
            elif storage.blob and may_assign:
                ends.assigned[value] = storage.blob
            elif (oldest := _oldest(value)) and type(oldest.place) is Held and oldest not in needed:
                ends.carried[value] = oldest  # Nothing can read that again, so its memory is free.
            else:
                ends.held.append(value)
                if storage.layout.size == 1:  # It is likely to be read next, as a loss is.
                    ends.fetched.append(value)
    # An upload that a storage still has is kept too, so that it travels only once.
    ends.held.extend(x for x in inputs if type(x.place) is np.ndarray and x.storage)
    return ends


def _oldest(value: Value) -> Value | None:
    """Return the value that the storage had when the record began."""
    earlier = value.previous
    while earlier and earlier.previous:
        earlier = earlier.previous
    return earlier


def _settle(
    ends: Ends, held: list[Held], arrays: dict[Value, np.ndarray], rest: list[Instruction]
) -> None:
    for value, older in ends.carried.items():
        value.place, older.place = older.place, None
    for value, tensor in zip(ends.held, held, strict=True):
        value.place = tensor
    for value, blob in ends.assigned.items():
        value.place = blob
    for value in ends.outputs:
        value.previous = None
    for value, array in arrays.items():
        if array.size == 1 and type(value.place) is Held:
            value.copy = array
    record.main.start_again(rest)


def _abandon(ends: Ends, count: int) -> None:
    """Give up instructions that may have run, since running them again might update twice.

    The tensors that they change keep their places, where all of them are new or all are old.
    """
    for older in ends.carried.values():
        older.copy = None
    failures.undo(range(count), UnavailableError("the server's answer to its operator was lost"))
