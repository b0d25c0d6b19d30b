"""Loops, whose bodies are traced once however many trips they make."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from outboard._src.ops.arguments import TensorLike, invalid, shape_of, size
from outboard._src.ops.control import assign_last, check, require_functions
from outboard._src.ops.creation import zeros
from outboard._src.ops.shapes import stack
from outboard._src.tensor import Tensor, TracedTensor, apply, entered, executor_for, name_in
from outboard._src.tracing import trees
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace, current_trace
from outboard_protocol.errors import DataDependentError, ShapeError, TracingError
from outboard_protocol.graph import Graph, Input, Node

__all__ = ["scan", "while_loop"]


def while_loop(condition: Callable[..., TensorLike], body: Callable[..., Any], state: Any) -> Any:
    """Replace `state` with `body(state)` while `condition(state)` holds, and return the last.

    A tuple is passed as several arguments. The body must keep the state's nesting, dtypes and
    shapes. It may use any tensor in scope, and assign blobs.
    """
    require_functions(condition, body)
    is_several = type(state) is tuple

    def call(function: Callable[..., Any], state: Any) -> Any:
        return function(*state) if is_several else function(state)

    trace = current_trace()
    if trace is None:
        while call(condition, state):
            state = call(body, state)
        return state

    initial = _Tensors(state)
    enters = name_in(trace, call(condition, initial.tree))
    loop = _TracedLoop(trace, "while_loop", initial)
    with loop.trip() as before:
        after = _Tensors(call(body, before))
        initial.require_nested_alike(after, "while_loop", "the state")
        goes_on = name_in(trace, call(condition, after.tree))
        loop.carry(after)
        loop.take([trace.fresh_name(), trace.fresh_name(), *loop.before])  # a trip, a condition
    graph = loop.graph([goes_on, *loop.after])
    operands = ["", enters, *loop.initial]
    return loop.finish(trace.add_node("onnx", "Loop", operands, {"body": graph}, len(loop.after)))


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Do `carry, y = body(carry, x)` for each row of `xs`. Return the last carry, and all the ys.

    The carry, `xs` and `y` are tensors or None, or nested tuples, lists and dicts of them. Without
    `xs`, give the `length`. With `reverse`, the trips go from the last row to the first, and each
    `y` still stands where its `x` did. The body must keep the carry's nesting, dtypes and shapes.
    It may use any tensor in scope, and assign blobs.
    """
    require_functions(body)
    trace = current_trace()
    leaves, _ = trees.flatten((carry, xs))
    with contextlib.nullcontext() if trace else entered(executor_for(leaves)):
        initial, scanned = _Tensors(carry), _Tensors(xs)
        sequences = _sequences(scanned.leaves, length)

        def step(carry: Any, rows: Iterable[Tensor]) -> tuple[_Tensors, _Tensors]:
            result = body(carry, scanned.tree_of(rows))
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TracingError(f"scan at {user_line()}: the body must return (carry, y)")
            after, y = map(_Tensors, result)
            initial.require_nested_alike(after, "scan", "the carry")
            return after, y

        if trace is None:
            return _eager_scan(step, initial, sequences, reverse)
        return _traced_scan(trace, step, initial, sequences, reverse)


def _sequences(xs: list[Tensor], length: int | None) -> list[Tensor]:
    """Return the tensors to scan, once they are seen to have equally many rows."""
    if length is None and not xs:
        raise invalid("scan needs xs to scan, or a length")
    counts = [] if length is None else [size(length, "the length")]
    if counts and counts[0] < 0:
        raise invalid(f"scan's length cannot be negative: {length}")
    # The length is scanned too, as rows of nothing, so the server checks what only it can know.
    sequences = [*xs, *(zeros((count, 0)) for count in counts)]
    for x in xs:
        with contextlib.suppress(DataDependentError):
            if not x.ndim:
                raise ShapeError(f"scan at {user_line()}: a scalar has no rows to scan")
            counts.append(shape_of(x)[0])
    for count in counts[1:]:
        if count != counts[0]:
            first = "the first of xs has" if length is None else "the length asks for"
            raise ShapeError(
                f"scan at {user_line()}: the lengths differ: {first} {counts[0]} rows, "
                f"but one of xs has {count}"
            )
    return sequences


class _Tensors:
    """A tree of tensors. Its numbers and arrays become tensors, and None stays as it is."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = trees.flatten(tree)
        self._gaps = tuple(leaf is None for leaf in leaves)
        self.leaves = [apply("outboard.Read", leaf) for leaf in leaves if leaf is not None]

    @property
    def tree(self) -> Any:
        return self.tree_of(self.leaves)

    def tree_of(self, tensors: Iterable[Tensor]) -> Any:
        """Return other tensors, nested as these are."""
        remaining = iter(tensors)
        leaves = (None if is_gap else next(remaining) for is_gap in self._gaps)
        return trees.unflatten(self._structure, leaves)

    def require_nested_alike(self, other: "_Tensors", loop: str, what: str) -> None:
        if (self._structure, self._gaps) != (other._structure, other._gaps):
            raise TracingError(f"{loop} at {user_line()}: the body changes {what}'s nesting")


_Step = Callable[[Any, Iterable[Tensor]], tuple[_Tensors, _Tensors]]


def _traced_scan(
    trace: Trace, step: _Step, initial: _Tensors, sequences: Sequence[Tensor], reverse: bool
) -> tuple[Any, Any]:
    scanned = [name_in(trace, x) for x in sequences]
    loop = _TracedLoop(trace, "scan", initial)
    rows = [trace.fresh_name() for _ in scanned]
    first_axis = trace.literal(np.zeros(1, np.int64))
    for name, row in zip(scanned, rows, strict=True):  # This node has a row's spec, even of none.
        trace.specs.note_node(Node("onnx", "ReduceMax", [name, first_axis], [row], {"keepdims": 0}))
    with loop.trip() as before:
        after, y = step(before, (TracedTensor(trace, row) for row in rows))
        loop.carry(after)
        loop.take([*loop.before, *rows])
        collected = [name_in(trace, leaf) for leaf in y.leaves]
    settings = {
        "body": loop.graph([*loop.after, *collected]),
        "num_scan_inputs": len(rows),
        "scan_input_directions": [1] * len(rows) if reverse else None,
        "scan_output_directions": [1] * len(collected) if reverse and collected else None,
    }
    operands, kept = [*loop.initial, *scanned], len(loop.after)
    names = trace.add_node("onnx", "Scan", operands, settings, kept + len(collected))
    return loop.finish(names[:kept]), y.tree_of(TracedTensor(trace, name) for name in names[kept:])


def _eager_scan(
    step: _Step, carry: _Tensors, sequences: Sequence[Tensor], reverse: bool
) -> tuple[Any, Any]:
    length = len(sequences[0])
    if not length:  # The body never runs, so only a trace of it tells the shapes of its rows.
        with (trace := Trace(executor_for(sequences).remote)).active():
            ys = _Tensors(_traced_scan(trace, step, carry, sequences, reverse)[1])
            specs = [trace.specs.of(name_in(trace, leaf)) for leaf in ys.leaves]
        return carry.tree, ys.tree_of(zeros(spec.shape, spec.dtype) for spec in specs)

    rows: list[_Tensors] = []
    for trip in reversed(range(length)) if reverse else range(length):
        after, y = step(carry.tree, (x[trip] for x in sequences))
        _require_same_specs("scan", carry.leaves, after.leaves)
        y.require_nested_alike(rows[0] if rows else y, "scan", "y")
        carry = after
        rows.append(y)
    columns = zip(*(row.leaves for row in (rows[::-1] if reverse else rows)), strict=True)
    return carry.tree, rows[0].tree_of(map(stack, columns))


class _TracedLoop:
    """The names of a loop's state: the user's tensors, and then the blobs that its body assigns."""

    def __init__(self, trace: Trace, kind: str, state: _Tensors) -> None:
        self._trace, self._kind, self._state = trace, kind, state
        self.initial = [name_in(trace, leaf) for leaf in state.leaves]
        self.before = [trace.fresh_name(like=name) for name in self.initial]
        self.after: list[str] = []

    @contextlib.contextmanager
    def trip(self) -> Iterator[Any]:
        """Trace the block as the body, and yield the state that it begins with."""
        trace = self._trace
        with trace.nested(is_loop=True) as self._block:
            yield self._state.tree_of(TracedTensor(trace, name) for name in self.before)
        self.initial += map(trace.read_blob, self._block.blobs_assigned)

    def carry(self, state: _Tensors) -> None:
        """End the body with this state."""
        trace, assigned = self._trace, self._block.blobs_assigned
        self.before += [trace.blob_at_start(blob) for blob in assigned]
        self.after = [*(name_in(trace, leaf) for leaf in state.leaves), *assigned.values()]
        before, after = ([TracedTensor(trace, n) for n in ns] for ns in (self.before, self.after))
        try:
            trace.specs.of_all([*self.before, *self.after])  # One round trip tells them all.
        except DataDependentError:
            for old, new in zip(before, after, strict=True):
                message = f"the body of a {self._kind} changes the state's shape"
                check(_rank_and_shape(old) == _rank_and_shape(new), message)
        else:
            _require_same_specs(self._kind, before, after)

    def take(self, inputs: Sequence[str]) -> None:
        """Name the body's inputs, which go out of scope with it."""
        self._block.graph.inputs = list(map(Input, inputs))

    def graph(self, outputs: Sequence[str]) -> Graph:
        block = self._block
        block.graph.outputs = list(outputs)
        block.graph.nodes[:0] = [  # These bind the blobs that the body only reads.
            Node("outboard", "Watch", [self._trace.read_blob(blob)], [name], {})
            for blob, name in block.blobs_at_start.items()
            if blob not in block.blobs_assigned
        ]
        return block.graph

    def finish(self, last: Sequence[str]) -> Any:
        """Assign the blobs from the last state, and return the user's part of it."""
        return self._state.tree_of(assign_last(self._trace, [*self._block.blobs_assigned], last))


def _require_same_specs(loop: str, before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
    for old, new in zip(before, after, strict=True):
        if (old.dtype, shape_of(old)) != (new.dtype, shape_of(new)):
            raise ShapeError(
                f"{loop} at {user_line()}: the body turns {old.dtype}{list(old.shape)} into "
                f"{new.dtype}{list(new.shape)}"
            )


def _rank_and_shape(x: Tensor) -> Tensor:
    shape = apply("Shape", x)
    return apply("Concat", apply("Shape", shape), shape, axis=0)
