"""The gradient of a loop, which is another loop, and so can be differentiated again.

It runs backwards over the state that each trip began with, and computes the trip anew from that. So
it keeps one state for each trip, and none of the body's other values.

The gradient of a lookup is a scatter into zeros as large as its table. A trip gives only that
scatter's positions and updates, so its work follows the rows that it has looked up.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from outboard_kernels.dtypes import FLOATS, computed_in
from outboard_kernels.program import Spec
from outboard_protocol.errors import GraphError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.gradients.backward import backpropagate
from outboard_server.compiler.gradients.rules import SEVERAL_RULES, Partials
from outboard_server.compiler.primitives import Body, Value
from outboard_server.compiler.rewrites.sparse import Scatter, is_scatter_into_zeros

Gradients = dict[int, Value]  # by the position of an operand, or of a result

_SUMS = ("add", "copy", "reshape")  # Each of these gives the sum of its operands' elements.


class _Terms(NamedTuple):
    """A gradient as a sum, with the gradients of lookups set apart."""

    dense: list[Value]
    sparse: list[Scatter]

    @classmethod
    def of(cls, gradient: Value, loop: p.Loop) -> "_Terms":
        """Split a gradient that the loop's body has computed."""
        terms, pending, seen = cls([], []), [gradient], set()
        while pending:
            x = pending.pop()
            is_open = x.is_pending and x.serial > loop.start and x not in seen
            seen.add(x)  # A sum that is used twice stays whole, or the terms could multiply.
            if is_open and x.primitive == "scatter" and x.params["operation"] == "add":
                terms.sparse.append(Scatter.of(x))
                pending += [] if is_scatter_into_zeros(x) else [x.operands[0]]
            elif is_open and x.primitive in _SUMS and all(y.size == x.size for y in x.operands):
                pending += x.operands
            else:
                terms.dense.append(x)
        return terms if terms.sparse else cls([gradient], [])

    @property
    def rows(self) -> list[Value]:
        return [x for scatter in self.sparse for x in (scatter.positions, scatter.updates)]

    def stacked(self, stacks: Iterator[Value]) -> "_Terms":
        """Return the scatters of all trips, from the next stacks, which are those of `rows`."""
        scatters = [
            x._replace(positions=next(stacks), updates=p.moveaxis(next(stacks), 0, x.axis))
            for x in self.sparse
        ]
        return _Terms([], scatters)

    def total(self, source: Value, earlier: Value | None) -> Value:
        """Sum the terms. Each scatter has zeros of its own, by which the sparse rules know it."""
        sparse = [x.added_to(p.full(x.table, 0, x.updates.dtype)) for x in self.sparse]
        given = (x for x in (earlier, *self.dense, *sparse) if x is not None)
        terms = (p.reshape(x, source.shape) for x in given)
        return functools.reduce(lambda total, x: p.accumulating(total) + x, terms)

    def added_in_place(self, total: Value) -> Value:
        for x in self.dense:
            total += p.reshape(x, total.shape)
        for scatter in self.sparse:
            total = scatter.added_to(total)
        return total


def _loop(
    gradients: Sequence[Value | None],
    results: Sequence[Value],
    is_wanted: Sequence[bool],
    /,
    *operands: Value,
    conditional: bool,
    **params: Any,
) -> Partials:
    seeds = {k: gradient for k, gradient in enumerate(gradients) if gradient is not None}
    if params["length"] is None:  # Any other loop with a gradient has had its trips counted.
        raise GraphError("a while_loop in a backward function has no gradient; use a scan")
    if conditional:
        partials = _of_branch(seeds, is_wanted, operands, params["body"])
    else:
        partials = _of_scan(seeds, is_wanted, operands, results[0], **params)
    return [partials.get(k) for k in range(len(operands))]


def _of_branch(
    seeds: Gradients, is_wanted: Sequence[bool], operands: Sequence[Value], body: Body
) -> Gradients:
    """Differentiate a loop that makes one trip or none."""
    condition, branch = operands[0], p.Loop()
    with branch.trip():
        taken = _of_trip(body, operands, seeds, is_wanted)
    split = {k: _Terms.of(term, branch) for k, term in taken.items()}
    parts = [x for terms in split.values() for x in (*terms.dense, *terms.rows)]
    results = iter(branch.when(condition, parts, list(map(p.zeros_like, parts))))
    partials = {k: p.where(condition, 0, seed) for k, seed in seeds.items()}
    for k, terms in split.items():
        dense = [next(results) for _ in terms.dense]
        scatters = [
            x._replace(positions=next(results), updates=next(results)) for x in terms.sparse
        ]
        partials[k] = _Terms(dense, scatters).total(operands[k], partials.get(k))
    return partials


def _of_scan(
    seeds: Gradients,
    is_wanted: Sequence[bool],
    operands: Sequence[Value],
    result: Value,
    *,
    body: Body,
    carried: int,
    scanned: int,
    length: int,
    **_: Any,
) -> Gradients:
    """Differentiate the trips from the last to the first, in as few loops as can be.

    A part of the state has no gradient until a later trip uses it. Zeros in its place could meet an
    infinity, so a trip that changes which parts have one gets a loop of its own.
    """
    rows = range(carried, carried + scanned)
    is_wanted = [x.dtype in FLOATS for x in operands[:carried]] + [*is_wanted[carried:]]
    of_state = {k: seed for k, seed in seeds.items() if k < carried}
    of_stacks = {k: seed for k, seed in seeds.items() if k >= carried}
    of_captured: Gradients = {}
    of_rows: list[tuple[int, Gradients]] = []  # for each loop, with its number of trips
    reached: set[int] = set()
    while length:
        loop = p.Loop()
        with loop.trip():
            inputs = [p.stand_in(x.spec) for x in body.inputs[: rows.stop]]
            state = {k: loop.carry(p.accumulating(seed)) for k, seed in of_state.items()}
            stacked = {k: p.stand_in(Spec(x.dtype, x.shape[1:])) for k, x in of_stacks.items()}
            terms = _of_trip(body, [*inputs, *operands[rows.stop :]], state | stacked, is_wanted)

        # After the last trip the parts with a gradient only grow, which bounds the number of loops.
        reached = {k for k in terms if k < carried}
        parts = sorted(reached | state.keys() if of_rows else reached)
        trips = length if parts == sorted(state) else 1
        loop.updates |= {part: p.zeros_like(part) for part in state.values()}
        sums = {k: state[k] if k in state else loop.carry(_zeros(operands[k])) for k in parts}
        loop.updates |= {sums[k]: p.accumulating(terms[k]) for k in reached}
        deferred: dict[int, _Terms] = {}  # the lookups that are scattered once, after the loop
        for k in (k for k in terms if k >= rows.stop):
            split = _Terms.of(terms[k], loop)
            if split.dense or trips * sum(x.updates.size for x in split.sparse) > terms[k].size:
                sums[k] = loop.carry(of_captured.get(k, _zeros(operands[k])))
                loop.updates[sums[k]] = split.added_in_place(sums[k])
            else:
                deferred[k] = split
        collected = {k: terms[k] for k in rows if k in terms}
        stacks = [*collected.values(), *(x for split in deferred.values() for x in split.rows)]

        used = set(loop.behind([*loop.updates.values(), *stacks]))
        sequences = {stacked[k]: seed for k, seed in of_stacks.items()}
        for k, x in enumerate(inputs):
            if x in used:  # Only those parts of the state are kept that the gradient needs.
                sequences[x] = operands[k] if k in rows else p.state_history(result, k)
        for row, x in sequences.items():
            loop.scanned[row] = _reversed(p.slice_along(x, 0, length - trips, length))

        results = iter(loop.scan(trips, list(sums.values()), stacks))
        last = {k: next(results) for k in sums}
        of_state = {k: last.pop(k) for k in parts}
        of_captured |= last
        of_rows.insert(0, (trips, {k: _reversed(next(results)) for k in collected}))
        for k, split in deferred.items():
            of_captured[k] = split.stacked(results).total(operands[k], of_captured.get(k))
        length -= trips

    def joined(k: int) -> Value:
        zeros = _zeros(operands[k])
        return p.concatenate([some.get(k, p.slice_along(zeros, 0, 0, n)) for n, some in of_rows], 0)

    of_scanned = {k: joined(k) for k in rows if any(k in some for _, some in of_rows)}
    return {k: of_state[k] for k in reached} | of_scanned | of_captured


def _of_trip(
    body: Body, arguments: Sequence[Value], seeds: Mapping[int, Value], is_wanted: Sequence[bool]
) -> Gradients:
    """Compute one trip, and return the wanted gradients of its arguments that are not absent."""
    inputs = list(map(p.copy, arguments))
    outputs = body(*inputs)
    sources = {x: k for k, x in enumerate(inputs) if is_wanted[k]}
    sums = backpropagate([outputs[k] for k in seeds], list(seeds.values()), list(sources))
    return {k: sums[x] for x, k in sources.items() if x in sums}


def _zeros(x: Value) -> Value:
    return p.full(x.shape, 0, computed_in(x.dtype))


def _reversed(x: Value) -> Value:
    return p.slice_along(x, 0, None, None, -1)


SEVERAL_RULES["loop"] = _loop
