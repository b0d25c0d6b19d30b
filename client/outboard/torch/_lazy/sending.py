"""Sends the record to the server, in one round trip."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from outboard._src.transport import outcomes
from outboard._src.transport.remote_graph import StepOptions
from outboard._src.transport.session import Held
from outboard.torch._lazy import box, failures, leaving, record, steps
from outboard.torch._lazy.fragments import Instruction, Outline
from outboard.torch._lazy.steps import Ends
from outboard.torch._lazy.values import Value
from outboard_protocol.errors import Error


def fetch(value: Value) -> np.ndarray:
    """Return a value's contents, which the caller must not change."""
    return fetch_all([value])[0]


def fetch_all(values: Sequence[Value]) -> list[np.ndarray]:
    if record.current() is not record.main:
        return send(values)
    arrays: dict[Value, Any] = {}
    for value in values:
        if isinstance(value.place, Error):
            raise record.lost(value.place)
        arrays[value] = value.place if isinstance(value.place, np.ndarray) else value.copy
    if missing := [value for value, array in arrays.items() if array is None]:
        arrays.update(zip(missing, send(missing), strict=True))
    return [arrays[value] for value in values]


def send(wanted: Sequence[Value] = ()) -> list[np.ndarray]:
    """Run all that has been recorded, and return the contents of the wanted values."""
    with record.lock:
        if (pending := record.current()) is not record.main:  # Such a record is never sent.
            return list(map(pending.contents, wanted))
        try:
            return _send(wanted)
        except leaving.OUTAGES as error:
            if not leaving.recover(error, wanted):
                raise
        return _send(wanted)


def _send(wanted: Sequence[Value]) -> list[np.ndarray]:
    for callback in box.before_send:
        callback()
    pending = record.current()
    instructions = pending.instructions
    outline = Outline(instructions)
    ends = _ends(instructions, outline.inputs, wanted)
    if not ends.outputs:
        if instructions:
            pending.start_again([])
        return []
    remote = box.workspace()._remote
    held = remote.session.new_tensors(len(ends.held))
    options = StepOptions(carried=len(ends.carried), fetched=len(ends.fetched))
    try:
        graph, inputs = steps.prepare(remote, instructions, outline, ends)
        arrays = dict(zip(ends.fetched, graph.run(inputs, options, hold=held), strict=True))
    except BaseException as error:
        if outcomes.took_effect(error):
            pending.start_again([])
            _settle(ends, held, {})
        elif isinstance(error, Error) and not isinstance(error, leaving.OUTAGES):
            culprit = failures.blame(error, instructions)
            pending.start_again(failures.without(culprit, error, instructions))
        raise
    pending.start_again([])
    _settle(ends, held, arrays)
    return [arrays[value] for value in wanted]


def _ends(
    instructions: Sequence[Instruction], inputs: list[Value], wanted: Sequence[Value]
) -> Ends:
    """Choose what the server keeps: the values of storages that the program still has."""
    ends = Ends({}, [], [], {})
    for _, _, results, _ in instructions:
        for value in results:
            if not (value.owner and (storage := value.storage)):
                continue
            if storage.blob:
                ends.assigned[value] = storage.blob
            elif (oldest := _oldest(value)) and type(oldest.place) is Held:
                ends.carried[value] = oldest
            else:
                ends.held.append(value)
                if storage.layout.size == 1:  # It is likely to be read next, as a loss is.
                    ends.fetched.append(value)
    ends.held.extend(x for x in inputs if type(x.place) is np.ndarray and x.storage)
    ends.fetched.extend(value for value in wanted if value not in ends.fetched)
    return ends


def _oldest(value: Value) -> Value | None:
    """Return the value that the storage had when the record began."""
    earlier = value.previous
    while earlier and earlier.previous:
        earlier = earlier.previous
    return earlier


def _settle(ends: Ends, held: list[Held], arrays: dict[Value, np.ndarray]) -> None:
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
