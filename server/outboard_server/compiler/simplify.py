"""Builds a program from values, with no dead code, no copies and nothing computed twice."""

from collections.abc import Callable, Iterable, Sequence

from outboard_kernels.program import Instruction, Program
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.primitives import ALIASES, Place, Value

_BYTES_PER_INSTRUCTION = 700  # This covers Python's objects, and the tables that find duplicates.


def needed_for(results: Iterable[Value], yield_point: Callable[[], None]) -> list[Value]:
    """Return all that the results need, in order, back to values that are stored or known."""
    needed = dict.fromkeys(results)
    pending = list(needed)
    while pending:
        yield_point()
        value = pending.pop()
        if value.place is None and value.known is None:
            for operand in value.operands:
                if operand not in needed:
                    needed[operand] = None
                    pending.append(operand)
    return sorted(needed, key=lambda value: value.serial)


def build_program(
    stores: Sequence[Value], fetches: Sequence[Value], tf32: bool, meter: Meter
) -> tuple[Program, list[Place]]:
    """Return the program and its arguments' places. It is metered only while it is built."""
    needed = needed_for([*stores, *fetches], meter.yield_point)
    constants = {id(value.known): value.known.nbytes for value in needed if value.known is not None}
    with meter.taking(_BYTES_PER_INSTRUCTION * len(needed) + sum(constants.values())):
        return _program(needed, stores, fetches, tf32, meter.yield_point)


def _program(
    needed: Sequence[Value],
    stores: Sequence[Value],
    fetches: Sequence[Value],
    tf32: bool,
    yield_point: Callable[[], None],
) -> tuple[Program, list[Place]]:
    instructions: list[Instruction] = []
    arguments: dict[Place, int] = {}
    positions: dict[Value, int] = {}
    computed: dict[tuple[object, ...], int] = {}
    for value in needed:
        yield_point()
        operands: tuple[int, ...] = ()
        origin = ""
        if value.place is not None:
            primitive = "feed" if value.place.on_host else "load"
            params: dict[str, object] = {"index": arguments.setdefault(value.place, len(arguments))}
        elif value.known is not None:
            primitive, params = "constant", {"data": value.known.tobytes(), "spec": value.spec}
        elif value.primitive in ALIASES:
            positions[value] = positions[value.operands[0]]
            continue
        else:
            primitive, params, origin = value.primitive, value.params, value.origin
            operands = tuple(positions[operand] for operand in value.operands)
        work = (primitive, operands, tuple(params.items()))
        positions[value] = computed.setdefault(work, len(instructions))
        if positions[value] == len(instructions):
            instructions.append(Instruction(*work, value.spec, origin))
    stored = tuple(positions[value] for value in stores)
    fetched = tuple(positions[value] for value in fetches)
    return Program(tuple(instructions), stored, fetched, tf32), list(arguments)
