"""Tells the user, once, which line makes a loop compile anew in each iteration, and how."""

import warnings
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from outboard.torch._lazy.fragments import Instruction, Outline, Skeleton
from outboard.torch._lazy.lines import Line
from outboard.torch._lazy.values import Value

_PATIENCE = 10  # A loop may have this many more new graphs than known ones, as it warms up.
_MAX_LOOPS = 16


class _Call(NamedTuple):
    """What a graph depends on of an instruction. It keeps no tensor alive."""

    name: str
    line: Line
    skeleton: Skeleton
    inputs: list[int | type]
    kept: list[bool]

    @property
    def origin(self) -> tuple[str, Line]:
        return self.name, self.line


class _Loop(NamedTuple):
    excess: int
    calls: list[_Call]  # those of its latest new graph


_loops: OrderedDict[frozenset[Line], _Loop] = OrderedDict()  # A loop is known by its lines.
_told: set[Line] = set()


def note(
    instructions: Sequence[Instruction], outline: Outline, kept: Sequence[Value], is_new: bool
) -> None:
    """Count a record, which `is_new` if it has needed a new graph."""
    lines = frozenset([line for _, _, _, line in instructions])
    if not lines or not lines.isdisjoint(_told):
        return
    excess, before = _loops.pop(lines, (0, []))
    if not is_new:
        if excess > 1:
            _loops[lines] = _Loop(excess - 1, before)
        return
    calls = _calls(instructions, outline, set(kept))
    if excess < _PATIENCE:
        _loops[lines] = _Loop(excess + 1, calls)
        if len(_loops) > _MAX_LOOPS:
            _loops.popitem(last=False)
    elif found := _first_change(before, calls):
        call, change = found
        _told.add(call.line)
        message = (
            f"Outboard keeps compiling this loop, which is slow, because {call.name} at "
            f"{call.line} {change}. Only tensors' contents and lengths, and scalars, can change "
            "without that."
        )
        warnings.warn_explicit(message, RuntimeWarning, call.line.path, call.line.number)


def _calls(instructions: Sequence[Instruction], outline: Outline, kept: set[Value]) -> list[_Call]:
    return [
        _Call(
            fragment.name,
            line,
            fragment.skeleton,
            [outline.id_of(x) if type(x) is Value else type(x) for x in operands],
            [value in kept for value in results],
        )
        for fragment, operands, results, line in instructions
    ]


def _first_change(before: list[_Call], now: list[_Call]) -> tuple[_Call, str] | None:
    """Return the likeliest cause. Each kind of change here brings about the later kinds too."""
    had, has = (Counter(call.origin for call in calls) for calls in (before, now))
    for call in (*now, *before):
        if (count := has[call.origin]) != (last := had[call.origin]):
            return (
                call,
                f"ran {count} time(s) in this iteration, and {last} in the last",
            )
    pairs = [(old, new) for old, new in zip(before, now, strict=True) if old != new]
    for old, new in pairs:
        if old.origin != new.origin:
            return new, f"has taken the place of {old.name} at {old.line}"
        if old.skeleton is not new.skeleton:
            return new, _difference(old.skeleton, new.skeleton)
    for old, new in pairs:
        if old.kept != new.kept:
            return new, "gives a tensor that only some iterations keep"
    return (pairs[0][1], "takes other tensors than in the last iteration") if pairs else None


def _difference(old: Skeleton, new: Skeleton) -> str:
    if old.arity != new.arity:
        return f"takes {new.arity} inputs where it took {old.arity}, as from a growing list"
    if len(old.outputs) != len(new.outputs):
        return f"gives {len(new.outputs)} tensors where it gave {len(old.outputs)}"
    for first, second in zip(old.steps, new.steps, strict=False):
        if first.operator != second.operator:
            break
        for (name, was), (_, setting) in zip(first.attributes, second.attributes, strict=False):
            if was != setting:
                return f"has another setting: its {name} was {was!s:.60}, and is {setting!s:.60}"
    return "has another setting, or operands of another dtype, rank or layout"
