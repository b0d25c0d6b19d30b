"""Decides when the record is sent although nothing is read.

A loop's records are equal, and so share one graph, only if each ends at the same point of the loop.
That is the optimizer's step if there is one, or else the end of a backward. A record with neither
ends when it has grown, after a whole number of the loop's iterations.

All of this happens between the program's own operators. Whoever holds the record's lock may hold
values that no storage has, and those would not outlast a send.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from outboard.torch._lazy import postponed, record, sending
from outboard.torch._lazy.fragments import Instruction
from outboard.torch._lazy.values import Value

# These are weights of a record. Twice the last is still well within the limits on a graph.
_SHORT, _LONG = 2_000, 60_000


@dataclass(slots=True)
class _Pace:
    """Each moment is told by the round that the record was in."""

    looked_at: int = 0
    next_look: int = _SHORT  # A lighter record needs no thought.
    length: int = 0  # The record ends with this many instructions, once that is decided.
    backward_at: int | None = None
    stepped_at: int = 0
    reads_in_last_step: int = 1


_pace = _Pace()


def before_operator() -> None:
    if postponed.errors:
        postponed.raise_any()
    pending = record.main
    if _pace.looked_at != pending.round:
        _pace.looked_at, _pace.next_look, _pace.length = pending.round, _SHORT, 0
    if pending.weight >= _pace.next_look and not record.is_in_use():
        with record.lock:
            if _pace.looked_at == pending.round and _is_due(pending):
                sending.send()


def after_backward() -> None:
    """Send the record, unless it has been sent since the backward before."""
    if not (record.is_in_use() or _is_in_backward()):
        if _pace.backward_at == record.main.round:
            sending.send()
        _pace.backward_at = record.main.round


def after_step() -> None:
    """Send the record, unless the loop's own reads send it twice in each step anyway."""
    if record.is_in_use() or _is_in_backward():
        return
    with record.lock:
        reads = record.main.round - _pace.stepped_at
        # Reads that are far more than the last step's are no habit, but likely an evaluation.
        is_habit = reads <= _pace.reads_in_last_step + 1
        is_read_soon = reads >= 2 and is_habit
        try:
            if not is_read_soon or record.main.assigns_blobs():
                sending.send()
        finally:
            _pace.stepped_at, _pace.reads_in_last_step = record.main.round, reads


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def _is_due(pending: record.Record) -> bool:
    count, is_long = len(pending.instructions), pending.weight >= _LONG
    if not _pace.length:
        if period := _period(pending.instructions) if is_long else _iteration(pending.instructions):
            _pace.length = count + -count % period
        else:
            _pace.next_look = min(2 * pending.weight, 2 * _LONG if is_long else _LONG)
    return pending.weight >= 2 * _LONG or 0 < _pace.length <= count


def _iteration(instructions: Sequence[Instruction]) -> int:
    """Return the length of an iteration if these are a loop of inference, and otherwise 0.

    A model's layers repeat too, but each has weights of its own.
    """
    is_training = _is_in_backward() or _pace.backward_at == record.main.round
    if is_training or torch.is_grad_enabled() or not (period := _period(instructions)):
        return 0
    last, before = _inputs(instructions[-period:]), _inputs(instructions[-2 * period : -period])
    return period if 2 * len(last & before) >= len(last) else 0


def _inputs(instructions: Sequence[Instruction]) -> set[Value]:
    operands = (x for instruction in instructions for x in instruction.operands)
    return {x for x in operands if type(x) is Value and x.place is not None}


def _period(instructions: Sequence[Instruction]) -> int:
    """Return how far back the last third of these has occurred before, or 0 if it has not."""
    letters: dict[Hashable, str] = {}
    kinds = [(x.fragment.skeleton, x.line) for x in instructions]
    text = "".join([letters.setdefault(kind, chr(len(letters))) for kind in kinds])
    start = len(text) * 2 // 3
    earlier = text.rfind(text[start:], 0, -1)
    return 0 if earlier < 0 else start - earlier
