"""Bodies: functions from values to values, which a loop keeps as a parameter."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from outboard_kernels.program import Spec
from outboard_server.compiler.primitives.packed import unpacking_steps
from outboard_server.compiler.primitives.value import Place, Value, constant, current_trace

__all__ = ["Body", "made_since", "reapplied", "stand_in"]


@dataclass(frozen=True, eq=False)
class Body:
    """Values that refer to nothing outside them. Calling a body emits a copy of its steps."""

    inputs: tuple[Value, ...]
    steps: tuple[Value, ...]  # in order, without the inputs and constants
    outputs: tuple[Value, ...]

    @classmethod
    def cut_out(
        cls, inputs: Sequence[Value], steps: Sequence[Value], outputs: Sequence[Value]
    ) -> tuple["Body", list[Value]]:
        """Return a body of these values, and those that it captures, which are its last inputs."""
        copies: dict[Value, Value] = {}
        # A packed matrix is captured as it is, so the steps that unpack it join the body.
        outer = {operand for step in steps for operand in step.operands} - {*inputs, *steps}
        chains = (c for c in map(unpacking_steps, outer) if not any(x.is_watched for x in c))
        unpacking = {step for chain in chains for step in chain} - {*steps}
        steps = [*sorted(unpacking, key=lambda step: step.serial), *steps]
        own = {*inputs, *steps}
        used = [*(operand for step in steps for operand in step.operands), *outputs]
        captured = []
        for value in dict.fromkeys(x for x in used if x not in own):
            if value.known is not None and value.size == 1 and not value.is_watched:
                copies[value] = constant(value.known)
            else:
                captured.append(value)
        for index, value in enumerate([*inputs, *captured]):
            copies[value] = stand_in(value.spec)
            copies[value].place = Place(index)
        _copy(steps, copies)
        parts = ([*inputs, *captured], steps, outputs)
        return cls(*(tuple(copies[value] for value in part) for part in parts)), captured

    def __call__(self, *arguments: Value) -> list[Value]:
        copies = dict(zip(self.inputs, arguments, strict=True))
        _copy(self.steps, copies)
        return [copies.get(output, output) for output in self.outputs]


def stand_in(spec: Spec) -> Value:
    """Return a value of which only the spec is known."""
    return Value("input", (), {}, spec)


def reapplied(value: Value, operands: Iterable[Value]) -> Value:
    """Apply a value's primitive to other operands, which must have the same specs as its own."""
    current_trace.get().yield_point()
    copy = Value(value.primitive, tuple(operands), dict(value.params), value.spec)
    copy.origin, copy.weak, copy.recomputed_in = value.origin, value.weak, value.recomputed_in
    return copy


def made_since(
    start: int, results: Collection[Value], updates: Mapping[Value, Value] | None = None
) -> list[Value]:
    """Return in order what has been made since the serial `start`, and the results depend on.

    A stand-in depends on the value that `updates` has for it.
    """
    found: set[Value] = set()
    pending = list(results)
    while pending:
        current_trace.get().yield_point()
        value = pending.pop()
        if value.serial > start and value.is_pending and value not in found:
            found.add(value)
            pending += [updates[value]] if updates and value in updates else value.operands
    return sorted(found, key=lambda value: value.serial)


def _copy(steps: Sequence[Value], copies: dict[Value, Value]) -> None:
    for step in steps:
        copies[step] = reapplied(step, [copies.get(x, x) for x in step.operands])
