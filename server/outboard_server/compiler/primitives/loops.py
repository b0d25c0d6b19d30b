"""The primitive "loop", whose body is lowered once however many trips it makes.

Its operands are the first state of what it carries, the tensors whose rows it scans, and the values
that its body captures. The body takes them in that order, with one row for each scanned tensor. It
gives the next state, and then rows to stack. A loop makes `length` trips, or any number if that is
None. A conditional one also ends as soon as the first part of its state is false.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from outboard_kernels.dtypes import BOOL
from outboard_kernels.program import Spec
from outboard_server.compiler.primitives.bodies import Body, made_since, reapplied, stand_in
from outboard_server.compiler.primitives.elementwise import stop_gradient
from outboard_server.compiler.primitives.shapes import full, zeros_like
from outboard_server.compiler.primitives.value import (
    Value,
    checked_spec,
    constant,
    current_trace,
    emit_several,
    next_serial,
    results_of,
)

__all__ = ["Loop", "state_history"]

# These may fail or never end, so they stay in the body even if every trip computes the same.
_NEVER_HOISTED = ("guard", "loop")


class Loop:
    """A loop in the making. Its body is whatever is computed from its stand-ins, within `trip`.

    Other values that the body makes are the same on every trip, and are computed before the loop.
    """

    def __init__(self) -> None:
        self.start = next_serial()
        self.initial: dict[Value, Value] = {}  # the state before the first trip, by its stand-in
        self.updates: dict[Value, Value] = {}  # the state after a trip, likewise
        self.scanned: dict[Value, Value] = {}  # by the stand-in for a row
        self._checks = current_trace.get().checks
        self._passed = self.carry(self._checks.passed)

    def carry(self, initial: Value) -> Value:
        """Return the stand-in for a part of the state. The caller adds it to `updates`."""
        self.initial[state := stand_in(initial.spec)] = initial
        return state

    def row_of(self, x: Value) -> Value:
        self.scanned[row := stand_in(Spec(x.dtype, x.shape[1:]))] = x
        return row

    @contextlib.contextmanager
    def trip(self, is_needed: bool = False) -> Iterator[None]:
        """Make the block's checks on each trip. A needed loop runs even if no result is used."""
        self._checks.passed = self._passed
        try:
            yield
            # The run's checks depend on a loop that carries them, which it does if they change.
            passed = self._checks.passed
            self.updates[self._passed] = stop_gradient(passed) if is_needed else passed
        finally:
            self._checks.passed = self.initial[self._passed]

    def behind(self, results: Sequence[Value]) -> list[Value]:
        """Return the stand-ins and other values that the results need, on any number of trips."""
        return made_since(self.start, results, self.updates)

    def scan(self, length: int, state: Sequence[Value], rows: Sequence[Value]) -> list[Value]:
        """Make `length` trips. Return these parts of the last state, and a stack for each row."""
        if length == 0:
            stacks = [full((0, *row.shape), 0, row.dtype) for row in rows]
            return [*(self.initial[part] for part in state), *stacks]
        return self._checked(state, rows, length)

    def repeat(self, condition: Value, state: Sequence[Value]) -> list[Value]:
        """Make trips while a part of the state holds, and return these parts of the last state."""
        return self._checked(state, [], None, condition)

    def repeat_unchecked(self, condition: Value, state: Sequence[Value]) -> list[Value]:
        """Do as `repeat` does, but leave out the body's checks."""
        return self._emit(state, [], None, condition)

    def when(
        self,
        condition: Value,
        results: Sequence[Value],
        otherwise: Sequence[Value],
        equals: Sequence[Value] = (),
    ) -> list[Value]:
        """Make one trip for the results if the condition holds, and otherwise none.

        `equals` are values that equal `otherwise` whenever the condition holds. A body that writes
        to one of them writes to its state instead, which it can do in place.
        """
        flag, *state = map(self.carry, [condition, *otherwise])
        self.updates |= zip([flag, *state], [constant(False, BOOL), *results], strict=True)
        pairs = zip(equals, state, strict=False)
        written = {x: part for x, part in pairs if self._unwritten(self.updates[part]) is x}
        _, copies = _substituted(made_since(self.start, self.updates.values()), written)
        self.updates = {part: copies.get(x, x) for part, x in self.updates.items()}
        return self._checked(state, [], 1, flag)

    def anything_like(self, results: Sequence[Value]) -> list[Value]:
        """Return the cheapest `otherwise` for results that are used only if they are computed."""
        pairs = zip(map(self._unwritten, results), results, strict=True)
        return [
            x if x.serial < self.start and x.spec == y.spec else zeros_like(y) for x, y in pairs
        ]

    def _checked(
        self,
        state: Sequence[Value],
        rows: Sequence[Value],
        length: int | None,
        condition: Value | None = None,
    ) -> list[Value]:
        self._checks.passed, *results = self._emit([self._passed, *state], rows, length, condition)
        return results

    def _emit(
        self,
        state: Sequence[Value],
        rows: Sequence[Value],
        length: int | None,
        condition: Value | None = None,
    ) -> list[Value]:
        flags = [] if condition is None else [condition]
        needed = self.behind([*flags, *state, *rows])
        parts = [x for x in needed if x in self.initial and x is not condition]
        unchanged = {x: self.initial[x] for x in parts if self._is_unchanged(x)}
        carried = [*flags, *(x for x in parts if x not in unchanged)]
        scanned = [x for x in needed if x in self.scanned]

        needed, copies = _substituted(needed, unchanged)
        outputs = [copies.get(x, x) for x in (*(self.updates[part] for part in carried), *rows)]
        is_branch = condition is not None and length is not None
        steps = _steps_among(needed, {*carried, *scanned}, hoists=not is_branch)
        body, captured = Body.cut_out([*carried, *scanned], steps, outputs)
        operands = [self.initial[x] for x in carried] + [self.scanned[x] for x in scanned]
        stacks = [checked_spec(row.dtype, (length, *row.shape)) for row in rows]
        results = emit_several(
            "loop",
            (*operands, *captured),
            [*(part.spec for part in carried), *stacks],
            body=body,
            carried=len(carried),
            scanned=len(scanned),
            length=length,
            conditional=condition is not None,
        )
        last = self.initial | dict(zip(carried, results, strict=False))
        return [*(last[part] for part in state), *results[len(carried) :]]

    def _is_unchanged(self, part: Value) -> bool:
        return self._original(self.updates[part]) in (part, self.initial[part])

    def _original(self, value: Value) -> Value:
        """Return the value of which the body has made this one a copy, or else this one."""
        while value.primitive == "copy" and value.serial > self.start:
            (value,) = value.operands
        return value

    def _unwritten(self, value: Value) -> Value:
        """Return the value from which the body has made this one by writes, or in inner loops."""
        while (value := self._original(value)).serial > self.start and value.is_pending:
            source, index = value.operands[:1], value.params.get("index", 0)
            if value.primitive in ("reshape", "scatter"):
                value = source[0]
            elif value.primitive == "result" and index < source[0].params.get("carried", 0):
                value = source[0].operands[index]
            else:
                break
        return value


def _substituted(
    values: Sequence[Value], replacements: dict[Value, Value]
) -> tuple[list[Value], dict[Value, Value]]:
    """Return the values as computed from some replacements, and all that has been replaced."""
    copies = dict(replacements)
    for value in values:
        if any(operand in copies for operand in value.operands):
            copies[value] = reapplied(value, [copies.get(x, x) for x in value.operands])
    return [copies.get(x, x) for x in values if x not in replacements], copies


def _steps_among(values: Sequence[Value], inputs: set[Value], hoists: bool) -> list[Value]:
    """Return the values that belong in a body. With `hoists`, those are the ones that vary."""
    varying = set(inputs)
    for value in values:
        is_pinned = value.primitive in _NEVER_HOISTED or not (hoists or value.follows_extents)
        if (is_pinned and value.primitive != "input") or not varying.isdisjoint(value.operands):
            varying.add(value)
    return [value for value in values if value in varying and value not in inputs]


def state_history(result: Value, index: int) -> Value:
    """Return a part of a loop's state as it was before each trip, given any of the loop's results.

    The loop itself gets a further result, so that it need not run a second time.
    """
    (loop,) = result.operands
    params = loop.params
    body, carried = params["body"], params["carried"]
    part = body.inputs[index]
    if part not in body.outputs[carried:]:
        params["body"] = body = dataclasses.replace(body, outputs=(*body.outputs, part))
        params["results"] += (checked_spec(part.dtype, (params["length"], *part.shape)),)
    return results_of(loop)[body.outputs.index(part, carried)]
