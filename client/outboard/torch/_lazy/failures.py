"""What becomes of a record when the server refuses it or fails to run it.

Eager PyTorch would have raised at the operator that is to blame, and would not have run what
depends on it. So all that is undone: a storage that it has written gets its earlier value back, and
one that has none is left with the error.
"""

import re
from collections.abc import Collection, Sequence

import torch

from outboard._src.transport import interruptions
from outboard.torch._lazy import record
from outboard.torch._lazy.fragments import Instruction
from outboard.torch._lazy.values import Value
from outboard_protocol import errors
from outboard_protocol.errors import Error

# A node's source is its instruction's index, so a graph serves the same program at any line. The
# nodes of a recorded function have their own lines after it.
_ORIGIN = re.compile(r"(?P<operator>\S+) at #(?P<index>\d+)#(?P<line>.*?:\d+)?: ")


# A program may catch these by our classes, or by those that PyTorch raises.


class IndexOutOfRangeError(errors.IndexOutOfRangeError, IndexError):
    pass


class OutOfMemoryError(errors.OutOfMemoryError, torch.OutOfMemoryError):
    pass


class QuotaError(errors.QuotaError, OutOfMemoryError):
    pass


_CLASSES = {c.__bases__[0]: c for c in (IndexOutOfRangeError, OutOfMemoryError, QuotaError)}


def for_keeping(error: Error) -> Error:
    """Return the error in PyTorch's class, and without the traceback that keeps tensors alive."""
    return _CLASSES.get(type(error), type(error))(*error.args)


def label(index: int) -> str:
    return f"#{index}#"


def blame(error: Error, instructions: Sequence[Instruction]) -> int | None:
    """Return the index of the instruction that the error is about, and put its line into it."""
    if not (origin := _ORIGIN.match(message := str(error))):
        return None
    culprit = instructions[index := int(origin["index"])]
    name = origin["operator"] if origin["line"] else culprit.fragment.name
    error.args = (f"{name} at {origin['line'] or culprit.line}: {message[origin.end() :]}",)
    return index


def accuse(error: Error, suspect: Instruction) -> None:
    """Put an instruction's name and line into an error that is about none."""
    error.args = (f"{suspect.fragment.name} at {suspect.line}: {error}",)


def deeper_than(limit: int, instructions: Sequence[Instruction]) -> set[int]:
    """Return the indices of the instructions that end a chain of more than `limit`."""
    depths: dict[object, int] = {}
    deep = set()
    for index, (_, operands, results, _) in enumerate(instructions):
        depth = 1 + max((depths.get(x, 0) for x in operands), default=0)
        depths |= dict.fromkeys(results, depth)
        if depth > limit:
            deep.add(index)
    return deep


def undo(culprits: Collection[int], error: Error, is_news: bool = False) -> None:
    """Take these instructions off the record, with all that depend on them, because of an error.

    If the error `is_news` to the program, the record keeps it until it has been raised.
    """
    pending = record.main
    cause = for_keeping(error)
    failed: dict[Value, None] = {}
    kept: list[Instruction] = []
    for span in pending.units():
        unit = pending.instructions[span.start : span.stop]
        operands = (x for instruction in unit for x in instruction.operands)
        if any(k in culprits for k in span) or any(x in failed for x in operands):
            failed |= {value: None for instruction in unit for value in instruction.results}
        else:
            kept += unit
    with interruptions.deferred():
        for value in failed:
            value.place = cause
        for value in failed:
            if (storage := value.storage) and (earlier := _last_good(value)):
                storage.value = earlier
        for update in reversed(pending.start_again(kept)):
            update.undo()
        if is_news and not pending.error:
            pending.error = for_keeping(cause)


def _last_good(value: Value) -> Value | None:
    earlier = value.previous
    while earlier and isinstance(earlier.place, Error):
        earlier = earlier.previous
    return earlier
