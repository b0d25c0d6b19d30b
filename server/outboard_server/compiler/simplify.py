"""Builds a program from values: rewritten, without dead code or copies, and with no repeats."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from outboard_kernels.in_place import with_updates_in_place
from outboard_kernels.program import Instruction, Program, Spec
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.primitives import ALIASES, Body, Place, Value, next_serial
from outboard_server.compiler.rewrites import rewritten

_BYTES_PER_INSTRUCTION = 700  # This covers Python's objects, and the tables that find duplicates.


def needed_for(results: Iterable[Value], yield_point: Callable[[], None]) -> set[Value]:
    """Return all that the results need, back to values that are stored or known."""
    needed = set(results)
    pending = list(needed)
    while pending:
        yield_point()
        if (value := pending.pop()).is_pending:
            pending += set(value.operands) - needed
            needed.update(value.operands)
    return needed


def build_program(
    stores: Sequence[Value],
    fetches: Sequence[Value],
    tf32: bool,
    meter: Meter,
    inputs: Sequence[Value] = (),
) -> tuple[Program, list[Place]]:
    """Return the program and its arguments' places. It is metered only while it is built.

    The `inputs` are its first arguments, whether or not it uses them.
    """
    needed, replacements = _rewrite([*stores, *fetches], meter.yield_point)
    constants = {id(value.known): value.known.nbytes for value in needed if value.known is not None}
    with meter.taking(_BYTES_PER_INSTRUCTION * len(needed) + sum(constants.values())):
        return _program(needed, replacements, stores, fetches, tf32, meter, inputs)


def _body(body: Body, carried: int, tf32: bool, meter: Meter) -> Program:
    """Return the program of a loop's body, whose first stores overwrite its first arguments."""
    program, _ = build_program(body.outputs, [], tf32, meter, body.inputs)
    overwrites = tuple(k if k < carried else None for k in range(len(body.outputs)))
    return with_updates_in_place(program._replace(overwrites=overwrites), is_body=True)


def _extends(loop: Value, earlier: Instruction, tf32: bool, meter: Meter) -> bool:
    """Whether a loop's first results are those of an earlier loop, which has the same operands.

    That is so if a gradient is asked of a repeat of the earlier loop, and adds its state's history.
    """
    params, count = dict(earlier.params), len(earlier.results)
    if any(loop.params[name] != params[name] for name in params.keys() - {"body", "results"}):
        return False
    body = dataclasses.replace(loop.params["body"], outputs=loop.params["body"].outputs[:count])
    return _anonymous(_body(body, params["carried"], tf32, meter)) == _anonymous(params["body"])


def _anonymous(program: Program) -> Program:
    instructions = (instruction._replace(origin="") for instruction in program.instructions)
    return program._replace(instructions=tuple(instructions))


def _rewrite(
    results: Sequence[Value], yield_point: Callable[[], None]
) -> tuple[list[Value], dict[Value, Value]]:
    """Return all that the results need after rewriting, in order, and what replaces what.

    Values keep the order in which they were made, which decides how long each takes memory. Those
    that a rule makes go just before the value that they replace.
    """
    replacements: dict[Value, Value] = {}
    starts: list[int] = []  # For each replacement, its rule made the values from this serial on.
    anchors: list[tuple[int, ...]] = [()]  # the rank of each replaced value, after a blank

    def rank(value: Value) -> tuple[int, ...]:
        return (*anchors[bisect.bisect(starts, value.serial)], value.serial)

    needed = set(results)
    pending = list(dict.fromkeys(results))
    while pending:
        yield_point()
        if not (value := pending.pop()).is_pending:
            continue
        start, operands = next_serial(), value.operands
        if (replacement := rewritten(value)) is not None:
            replacements[value], operands = replacement, (replacement,)
            anchors.append(rank(value))
            starts.append(start)
        for operand in operands:
            if operand not in needed:
                needed.add(operand)
                pending.append(operand)
    return sorted(needed, key=lambda value: (*rank(value), math.inf)), replacements


def _program(
    needed: Sequence[Value],
    replacements: Mapping[Value, Value],
    stores: Sequence[Value],
    fetches: Sequence[Value],
    tf32: bool,
    meter: Meter,
    inputs: Sequence[Value],
) -> tuple[Program, list[Place]]:
    instructions: list[Instruction] = []
    arguments = {x.place: index for index, x in enumerate(inputs) if x.place}
    positions: dict[Value, int] = {}
    computed: dict[tuple[object, ...], int] = {}
    loops: dict[tuple[int, ...], int] = {}  # the position of the last loop over these operands

    def add(
        primitive: str,
        operands: tuple[int, ...],
        params: dict[str, Any],
        spec: Spec,
        origin: str = "",
    ) -> int:
        """Return the position of an instruction that does this work, and add one if none does."""
        work = (primitive, operands, tuple(params.items()))
        position = computed.setdefault(work, len(instructions))
        if position == len(instructions):
            instructions.append(Instruction(*work, spec, origin))
        return position

    def constant(known: np.ndarray, origin: str) -> int:
        # A folded broadcast stays one, since the layout of a sum's terms decides its rounding.
        distinct = known[*(slice(None if stride else 1) for stride in known.strides), ...]
        spec = Spec(known.dtype, distinct.shape)
        position = add("constant", (), {"data": distinct.tobytes(), "spec": spec}, spec)
        if distinct.shape == known.shape:
            return position
        whole = Spec(known.dtype, known.shape)
        return add("broadcast", (position,), {"shape": whole.shape}, whole, origin)

    def add_loop(loop: Value, operands: tuple[int, ...]) -> int:
        body = _body(loop.params["body"], loop.params["carried"], tf32, meter)
        params, position = loop.params | {"body": body}, loops.get(operands)
        if position is not None and _extends(loop, earlier := instructions[position], tf32, meter):
            instructions[position] = earlier._replace(params=tuple(params.items()))
        else:
            loops[operands] = add("loop", operands, params, loop.spec, loop.origin)
        return loops[operands]

    for value in needed:
        meter.yield_point()
        if value.place is not None:
            index = arguments.setdefault(value.place, len(arguments))
            position = add(
                "feed" if value.place.on_host else "load", (), {"index": index}, value.spec
            )
        elif value.known is not None:
            position = constant(value.known, value.origin)
        elif value in replacements:
            position = positions[replacements[value]]
        elif value.primitive in ALIASES:
            position = positions[value.operands[0]]
        else:
            operands = tuple(positions[operand] for operand in value.operands)
            if value.primitive == "loop":
                position = add_loop(value, operands)
            else:
                position = add(value.primitive, operands, value.params, value.spec, value.origin)
        positions[value] = position
    stored = tuple(positions[value] for value in stores)
    fetched = tuple(positions[value] for value in fetches)
    return Program(tuple(instructions), stored, fetched, tf32), list(arguments)
