"""Fragments, which are pieces of graphs, and instructions, which apply them to values.

A fragment keeps its numbers apart from its skeleton. So two programs that differ only in a rate or
a length have the same skeleton, and one graph can serve both, with that number as an argument.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from outboard.torch._lazy.lines import Line
from outboard.torch._lazy.values import Value

SIZES = "sizes"  # This operator joins lengths into a vector. It never reaches the server.


class Length(int):
    """A number that decides shapes, such as an extent or a slice's bound. It is never negative."""

    __slots__ = ()


class Unsigned(int):
    """A number that is too large for an int64, and so travels as a uint64."""

    __slots__ = ()


Number = bool | int | float
Operand = Value | Number


class Step(NamedTuple):
    """A node of a skeleton. An input that is left out is None."""

    operator: str  # such as "onnx.Add"
    inputs: tuple[int | None, ...]
    outputs: int
    attributes: tuple[tuple[str, Any], ...]
    source: str = ""


@dataclass(frozen=True, eq=False)
class Skeleton:
    """Steps that name values by position: first the inputs, then the numbers, then the results.

    Equal skeletons are one object, so that a long record is quick to recognise.
    """

    arity: int
    kinds: tuple[type, ...]  # those of the numbers
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]


_skeletons: weakref.WeakValueDictionary[Hashable, Skeleton] = weakref.WeakValueDictionary()


def skeleton_of(*fields: Any) -> Skeleton:
    return _skeletons.setdefault(fields, Skeleton(*fields))


class Fragment(NamedTuple):
    name: str  # It stands for the fragment in messages, such as "embedding".
    skeleton: Skeleton
    numbers: tuple[Number, ...] = ()


class Instruction(NamedTuple):
    fragment: Fragment
    operands: Sequence[Operand]
    results: Sequence[Value]
    line: Line


class _Ids(dict[Value, int]):
    """Results count up from 0, and inputs down from -1. A value that is new becomes an input."""

    def __init__(self, inputs: list[Value]) -> None:
        super().__init__((value, ~k) for k, value in enumerate(inputs))
        self._inputs = inputs

    def __missing__(self, value: Value) -> int:
        self[value] = id = ~len(self._inputs)
        self._inputs.append(value)
        return id


class Outline:
    """Instructions with their values and numbers taken out. What is left is hashable."""

    def __init__(self, instructions: Sequence[Instruction], inputs: Sequence[Value] = ()) -> None:
        self.inputs = list(inputs)  # These are followed by all others that no instruction makes.
        self.numbers: list[Number] = []
        self.operand_numbers: list[int] = []  # the positions of those that are no fragment's own
        self._ids = _Ids(self.inputs)
        self.id_of = self._ids.__getitem__
        # This runs for each instruction of each send, and an index is faster than a field's name.
        self._skeletons = tuple([instruction[0][1] for instruction in instructions])
        ids, numbers, made = self._ids, self.numbers, 0
        wiring: list[int | type] = []  # For each operand this has its id, or a number's kind.
        for fragment, operands, results, _ in instructions:
            for operand in operands:
                if type(operand) is Value:
                    wiring.append(ids[operand])
                else:
                    wiring.append(type(operand))
                    self.operand_numbers.append(len(numbers))
                    numbers.append(operand)  # type: ignore[arg-type]
            numbers += fragment[2]
            for result in results:
                ids[result] = made
                made += 1
        self._wiring = tuple(wiring)

    @property
    def key(self) -> Hashable:
        return self._skeletons, self._wiring

    def unused(self, outputs: Sequence[Value]) -> list[Value]:
        """Return the results that are neither operands nor among these outputs."""
        used = {*self._wiring, *map(self.id_of, outputs)}
        return [value for value, id in self._ids.items() if id >= 0 and id not in used]

    def joined(
        self, outputs: Sequence[Value], label: Callable[[int], str] | None = None
    ) -> Skeleton:
        """Return one skeleton for it all. `label` gives an instruction's source, by its index."""
        ends = [self.id_of(value) for value in outputs]
        arity, wiring = len(self.inputs), iter(self._wiring)
        numbers, fresh = itertools.count(arity), itertools.count(arity + len(self.numbers))
        made: list[int] = []
        steps: list[Step] = []

        def position(id: int | type) -> int:
            return next(numbers) if isinstance(id, type) else ~id if id < 0 else made[id]

        for index, skeleton in enumerate(self._skeletons):
            known = [position(id) for id in itertools.islice(wiring, skeleton.arity)]
            known += itertools.islice(numbers, len(skeleton.kinds))
            prefix = label(index) if label else ""
            for operator, inputs, count, attributes, source in skeleton.steps:
                placed = tuple([None if k is None else known[k] for k in inputs])
                steps.append(Step(operator, placed, count, attributes, prefix + source))
                known += itertools.islice(fresh, count)
            made += [known[k] for k in skeleton.outputs]
        kinds = tuple(map(type, self.numbers))
        return skeleton_of(arity, kinds, tuple(steps), tuple(map(position, ends)))


def fuse(
    name: str,
    instructions: Sequence[Instruction],
    outputs: Sequence[Value],
    inputs: Sequence[Value] = (),
    label: Callable[[int], str] | None = None,
) -> tuple[Fragment, list[Value]]:
    """Return one fragment that computes the outputs, and all its inputs, the given ones first."""
    outline = Outline(instructions, inputs)
    skeleton = outline.joined(outputs, label)
    return Fragment(name, skeleton, tuple(outline.numbers)), outline.inputs
