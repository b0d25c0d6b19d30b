"""The instructions that have been recorded and not yet sent."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from outboard.torch._lazy import dtypes, lines
from outboard.torch._lazy.fragments import (
    SIZES,
    Fragment,
    Instruction,
    Length,
    Operand,
    Step,
    skeleton_of,
)
from outboard.torch._lazy.values import Value
from outboard_protocol.errors import Error

# The device has one record, as a GPU has one default stream. Whoever uses it holds this lock.
lock = threading.RLock()

_DISTINCT = Fragment(
    "checkpoint", skeleton_of(1, (), (Step("outboard.Distinct", (0,), 1, ()),), (1,))
)


class NeedsContents(Exception):
    """An operator has read a value while its fragment was made, so no fragment can stand for it."""


class Update(NamedTuple):
    """Consecutive instructions that fail together, as those of a backward or an optimizer do."""

    first: Instruction
    length: int
    undo: Callable[[], None]  # It takes back what the program has changed on this machine.


class Record:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        # This is about a unit for each node that this round has added, and each 4 KiB to upload.
        self.weight = 0
        self.uploads: set[Value] = set()
        self.updates: list[Update] = []  # One that is a part of another comes before it.
        self.round = 0  # A round ends whenever instructions are taken off, usually by a send.
        # For each thread in a backward, these are the results of the checkpoint that it recomputes.
        self.recomputed: dict[int, set[Value]] = {}
        self.error: Error | None = None  # The program has yet to hear of this failure.

    @property
    def position(self) -> tuple[int, int]:
        """The round, and the number of instructions. No two states of the record share both."""
        return self.round, len(self.instructions)

    def assigns_blobs(self) -> bool:
        storages = (x.storage for instruction in self.instructions for x in instruction.results)
        return any(storage and storage.blob for storage in storages)

    def join(self, since: tuple[int, int], undo: Callable[[], None]) -> None:
        """Make one update of the instructions after a position, unless some have been sent."""
        then, start = since
        if then == self.round and (length := len(self.instructions) - start):
            self.updates.append(Update(self.instructions[start], length, undo))

    def units(self) -> Iterator[range]:
        """Yield the indices of each outermost update, and of each instruction that is in none."""
        lengths, start = {id(update.first): update.length for update in self.updates}, 0
        while start < len(self.instructions):
            yield (span := range(start, start + lengths.get(id(self.instructions[start]), 1)))
            start = span.stop

    def start_again(self, instructions: list[Instruction]) -> list[Update]:
        """Begin a round with only these instructions, and return the updates that are now gone."""
        kept, updates = set(map(id, instructions)), self.updates
        self.instructions, self.weight, self.uploads = instructions, 0, set()
        self.updates = [update for update in updates if id(update.first) in kept]
        self.round += 1
        return [update for update in updates if id(update.first) not in kept]

    def contents(self, value: Value) -> np.ndarray:
        """Answer a read while this is the current record, and is not the device's own."""
        raise NeedsContents


main = Record()
_records = [main]  # Each record after the device's own is of a fragment in the making.


def is_in_use() -> bool:
    """Whether this thread holds the lock, as it does within any operator."""
    return bool(lock._is_owned())  # type: ignore[attr-defined]


def current() -> Record:
    return _records[-1]


def is_nested() -> bool:
    """Whether a fragment is in the making, whose values stand for any and have no contents."""
    return len(_records) > 1


@contextlib.contextmanager
def nested(record: Record | None = None) -> Iterator[Record]:
    """Make another record the current one within the block, by default a new one."""
    _records.append(record or Record())
    try:
        yield _records[-1]
    finally:
        _records.pop()


@contextlib.contextmanager
def in_backward() -> Iterator[None]:
    """Take whatever runs with gradients enabled as the recomputation of a checkpoint."""
    # Without the lock, a nested record would be another thread's.
    recomputed, thread = (current() if is_in_use() else main).recomputed, threading.get_ident()
    is_outermost = thread not in recomputed
    try:
        recomputed[thread] = set()
        yield
    finally:
        if is_outermost:
            recomputed.pop(thread, None)


def add(fragment: Fragment, operands: Sequence[Operand]) -> list[Value]:
    """Record an instruction, and return its results."""
    pending = _records[-1]
    recomputed = pending.recomputed.get(threading.get_ident()) if pending.recomputed else None
    if recomputed is None:
        return _append(pending, fragment, operands)
    if not torch.is_grad_enabled():
        recomputed.clear()
        return _append(pending, fragment, operands)
    # The server would merge a recomputation with the forward, and so keep the forward's results.
    operands = [
        _append(pending, _DISTINCT, [x])[0] if type(x) is Value and x not in recomputed else x
        for x in operands
    ]
    recomputed.update(results := _append(pending, fragment, operands))
    return results


def _append(pending: Record, fragment: Fragment, operands: Sequence[Operand]) -> list[Value]:
    for operand in operands:
        if type(operand) is Value and (place := operand.place) is not None:
            if isinstance(place, Error):
                raise lost(place)
            if type(place) is np.ndarray and operand not in pending.uploads:
                pending.uploads.add(operand)
                pending.weight += 16 + place.nbytes // 4096
    skeleton = fragment.skeleton
    results = [Value()] if len(skeleton.outputs) == 1 else [Value() for _ in skeleton.outputs]
    # A named tuple's own constructor is written in Python, and takes twice as long as this.
    fields = fragment, operands, results, lines.current(skipped=4)
    pending.instructions.append(tuple.__new__(Instruction, fields))
    pending.weight += len(skeleton.steps)
    return results


def lost(cause: Error) -> Error:
    return type(cause)(f"at {lines.current()}: this tensor has no value, because of: {cause}")


def nodes(operator: str, count: int, /, *inputs: Any, **attributes: Any) -> list[Value]:
    """Record one of the server's operators, such as "onnx.Split", with `count` outputs.

    An input is a value, None, or a Python number, which is a float64, int64 or bool scalar. A list
    or a tuple of ints is a vector that is fixed, as axes are. A `torch.Size` is a vector of
    lengths, which may differ between the runs of one graph.
    """
    operands = [_as_operand(x) for x in inputs if x is not None]
    positions = iter(range(len(operands)))
    wiring = tuple(None if x is None else next(positions) for x in inputs)
    settings = tuple((name, _as_attribute(value)) for name, value in attributes.items())
    results = tuple(range(len(operands), len(operands) + count))
    skeleton = skeleton_of(len(operands), (), (Step(operator, wiring, count, settings),), results)
    return add(Fragment(operator.rpartition(".")[2], skeleton), operands)


def node(operator: str, /, *inputs: Any, **attributes: Any) -> Value:
    return nodes(operator, 1, *inputs, **attributes)[0]


def _as_operand(x: Any) -> Operand:
    if isinstance(x, torch.Size):
        return node(SIZES, *map(Length, x))
    if isinstance(x, list | tuple):
        return node("onnx.Constant", value_ints=x)
    return x


def _as_attribute(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return dtypes.to_numpy(value)
    return tuple(value) if isinstance(value, list | torch.Size) else value
