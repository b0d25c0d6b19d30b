"""What becomes of a record when the server refuses it or fails to run it."""

import re
from collections.abc import Sequence

from outboard.torch._lazy.fragments import Instruction
from outboard.torch._lazy.values import Value
from outboard_protocol.errors import Error

# A node's source is its instruction's index, so a graph serves the same program at any line. The
# nodes of a recorded function have their own lines after it.
_ORIGIN = re.compile(r"(?P<operator>\S+) at #(?P<index>\d+)#(?P<line>.*?:\d+)?: ")


def label(index: int) -> str:
    return f"#{index}#"


def blame(error: Error, instructions: Sequence[Instruction]) -> Instruction | None:
    """Return the instruction that the error is about, and put its line into the message."""
    if not (origin := _ORIGIN.match(message := str(error))):
        return None
    culprit = instructions[int(origin["index"])]
    name = origin["operator"] if origin["line"] else culprit.fragment.name
    error.args = (f"{name} at {origin['line'] or culprit.line}: {message[origin.end() :]}",)
    return culprit


def without(
    culprit: Instruction | None, error: Error, instructions: Sequence[Instruction]
) -> list[Instruction]:
    """Undo the culprit and all that depends on it, or else everything. Return what is left.

    Eager PyTorch would have raised before it ran those. So a storage that they have written gets
    its earlier value back, and only one that has none is left with the error.
    """
    failed: dict[Value, None] = {}
    kept = []
    cause = type(error)(*error.args)  # A traceback would keep the failed step's tensors alive.
    for instruction in instructions:
        depends = any(type(x) is Value and x in failed for x in instruction.operands)
        if depends or culprit is None or instruction is culprit:
            failed |= dict.fromkeys(instruction.results)
        else:
            kept.append(instruction)
    for value in reversed(failed):
        value.place = cause
        if (storage := value.storage) and value.previous:
            storage.value = value.previous
    return kept
