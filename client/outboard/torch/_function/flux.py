"""Keeps the loop over a `map` away from the tensors that steps in flight are writing."""

from collections.abc import Callable, Iterable

from outboard.torch._function import trees
from outboard.torch._function.recording import Recording
from outboard.torch._lazy import record
from outboard.torch._lazy.values import InFluxError, Storage, Value
from outboard.torch._tensors.tensor import RemoteTensor

_IN_FLUX = (
    "the steps of `map` run ahead of their loop, and are changing it. Return it from the step, or "
    "use it once the map has ended or been closed, as between maps over parts of the batches"
)


def withdraw(storages: Iterable[Storage]) -> dict[Value, Value]:
    """Make it an error to use these. Return each one's value, by the error that stands for it.

    Steps in flight write their tensors in place, so no value can say what those hold meanwhile.
    """
    values = {}
    for storage in storages:
        value, storage.value = storage.value, None
        assert value
        storage.assign(stand_in := Value(InFluxError(_IN_FLUX)))
        values[stand_in] = value
    return values


def give_back(values: dict[Value, Value]) -> None:
    """Give each storage a new value in its old place, unless the program has overwritten it."""
    with record.lock:
        for stand_in, value in values.items():
            if storage := stand_in.storage:
                storage.value = None
                storage.assign(Value(value.place))


def watch_use(recording: Recording) -> Callable[[], bool]:
    """Return what tells whether the program may since have used a tensor that the step writes."""
    rebound = [slot.get(()) for slot in recording.rebound if not slot.is_of_argument]
    tensors = [x for x in trees.flatten(rebound)[0] if isinstance(x, RemoteTensor)]
    storages = [*recording.written_state, *[x._storage for x in tensors]]
    values = {storage.value for storage in storages if storage.value}
    for value in values:
        value.copy = None  # Now any read takes a send.
    began = record.main.round

    def is_used() -> bool:
        operands = (x for instruction in record.main.instructions for x in instruction.operands)
        has_sent = record.main.round != began
        return bool(values) and (has_sent or not values.isdisjoint(operands))

    return is_used
