"""Lowers the graph of a loop or a branch once, to the body of a "loop" primitive.

That is called staging. It fails for a graph that reads a value while it is lowered, or changes a
shape from trip to trip. Its operator then lowers it trip by trip, as each trip comes to run.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

from outboard_kernels.dtypes import BOOL, FLOATS
from outboard_protocol.errors import DataDependentError, InvalidArgumentError, NotFoundError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.graph.module import Graph
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope, Variable

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def or_none(stage: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result | None]:
    """Return None if staging fails. A fault in a graph is reported only if a trip reaches it."""

    @functools.wraps(stage)
    def attempt(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result | None:
        try:
            return stage(*args, **kwargs)
        except (InvalidArgumentError, NotFoundError):
            return None

    return attempt


class StagedLoop:
    """A loop's graph, lowered on stand-ins. Nothing changes in the scope until it is emitted."""

    def __init__(
        self, scope: Scope, trip: Callable[[p.Loop, Scope], tuple[list[Value], list[Value]]]
    ) -> None:
        """`trip` lowers the graph, and returns the stand-ins of its state and the rows to stack."""
        self._scope = scope
        # Which blobs, random streams and names of the scope a trip assigns is found by trying one.
        assigned: dict[Variable, Value] = {}
        while True:
            self.loop = loop = p.Loop()
            self._variables = {name: loop.carry(_tensor(scope.find(name))) for name in assigned}
            with loop.trip(is_needed=True), scope.staging(self._variables) as inner:
                self.state, self.rows = trip(loop, inner)
            assigned = inner.assigned_since(scope)
            if assigned.keys() <= self._variables.keys():
                break
        loop.updates |= {self._variables[name]: value for name, value in assigned.items()}
        for before, after in loop.updates.items():
            _require_same_spec(before, after)
        steps = loop.behind([*loop.updates.values(), *self.rows])
        used = [*loop.scanned.values(), *(x for step in steps for x in step.operands)]
        if any(map(scope.needs_host, used)):
            raise DataDependentError("only the host can take rows of a tensor that stays there")
        for targets, sources in inner.gradient_requests:
            scope.note_gradient([*targets, *_through_trips(loop, targets, sources)], sources)

    @property
    def carried(self) -> list[Value]:
        return [*self.state, *self._variables.values()]

    def scan(self, length: int) -> list[Value]:
        """Make so many trips, and return the last state and the stacks."""
        return self._finish(self.loop.scan(length, self.carried, self.rows))

    def repeat(self, condition: Value) -> list[Value]:
        """Make trips while this part of the state holds, and return the last state."""
        return self._finish(self.loop.repeat(condition, self.carried))

    def _finish(self, results: Sequence[Value]) -> list[Value]:
        """Assign the scope's variables from a loop's results, and return the other results."""
        start, stop = len(self.state), len(self.carried)
        for name, value in zip(self._variables, results[start:stop], strict=True):
            self._scope.assign(name, value)
        return [*results[:start], *results[stop:]]


def carry(loop: p.Loop, initial: Sequence[Value]) -> list[Value]:
    return [loop.carry(_tensor(value)) for value in initial]


def update(loop: p.Loop, state: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    """Make the first outputs the next state, and return the others."""
    tensors = list(map(_tensor, outputs))
    loop.updates |= zip(state, tensors, strict=False)
    return tensors[len(state) :]


def branch(scope: Scope, condition: Value, if_true: Graph, if_false: Graph) -> list[Value]:
    """Stage a choice within a staged graph, as two loops of which one makes a trip."""
    holds = condition.astype(BOOL)
    return _when(scope, holds, if_true, _when(scope, ~holds, if_false, None)).results


class _Arm(NamedTuple):
    results: list[Value]
    if_skipped: list[Value]  # what the results are if the arm is not taken


def _when(scope: Scope, condition: Value, graph: Graph, other: _Arm | None) -> _Arm:
    loop = p.Loop()
    with loop.trip(), scope.staging({}) as inner:
        outputs = list(map(_tensor, inner.call(graph, [])))
    for request in inner.gradient_requests:
        scope.note_gradient(*request)
    assigned = inner.assigned_since(scope)
    otherwise = loop.anything_like(outputs) if other is None else other.results
    if len(otherwise) != len(outputs):
        raise DataDependentError("the branches give different numbers of results")
    variables = [_tensor(scope.find(name)) for name in assigned]
    old = [*otherwise, *variables]
    new = [*outputs, *assigned.values()]
    for before, after in zip(old, new, strict=True):
        _require_same_spec(before, after)
    if scope.tells_presence and any(value.dtype in FLOATS for value in new):
        raise DataDependentError("only the path taken tells which parameters have a gradient")
    results = loop.when(condition, new, old, old if other is None else other.if_skipped + variables)
    for name, value in zip(assigned, results[len(outputs) :], strict=True):
        scope.assign(name, value)
    return _Arm(results[: len(outputs)], otherwise)


def _tensor(value: Value | None) -> Value:
    if value is None or value.dtype == p.SEQUENCE.dtype:
        raise DataDependentError("a staged graph passes on only tensors that exist before it")
    return p.strong(value)


def _require_same_spec(before: Value, after: Value) -> None:
    if before.spec != after.spec or after.weak:
        raise DataDependentError("a staged graph must keep its shapes and dtypes")


def _through_trips(loop: p.Loop, targets: Sequence[Value], sources: Sequence[Value]) -> set[Value]:
    """Return what a body's gradient would reach through the state and the rows, if it went there.

    It cannot, since those are stand-ins, so staging fails if a source is among them.
    """
    outer = {x for x in sources if x.serial < loop.start or x.place is not None}
    inputs = loop.initial | loop.scanned
    pending = [x for x in p.made_since(loop.start, targets) if x in inputs] if outer else []
    seen: set[Value] = set()
    while pending:
        if (value := pending.pop()) in outer:
            raise DataDependentError("a gradient in a staged graph must stay within one trip")
        if value not in seen and value.dtype in FLOATS:
            seen.add(value)
            pending += value.operands
            pending += [links[value] for links in (inputs, loop.updates) if value in links]
    return seen
