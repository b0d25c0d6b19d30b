"""Makes a segment read copies in place of its conversions."""

from collections.abc import Mapping, Sequence

import numpy as np

from outboard_kernels.program import ARGUMENTS, Instruction, Program
from outboard_server.compiler.segments import Segment
from outboard_server.execution.conversions.finding import Conversion, Use, Uses


def reading_copies(segment: Segment, uses: Uses, registers: Mapping[Conversion, int]) -> Segment:
    """Return the segment without those conversions whose copies are in these registers."""
    uses = {operand: use for operand, use in uses.items() if use.conversion in registers}
    if not uses:
        return segment
    program, arguments = segment.program, list(segment.arguments)
    instructions: list[Instruction] = []
    loads: dict[Conversion, int] = {}
    moved: dict[int, int] = {}

    def add(instruction: Instruction, *operands: int) -> int:
        instructions.append(instruction._replace(operands=operands))
        return len(instructions) - 1

    def read(use: Use) -> int:
        conversion, views = use
        if conversion not in loads:
            load = Instruction("load", (), (("index", len(arguments)),), conversion.result)
            loads[conversion] = add(load)
            arguments.append(registers[conversion])
        last = loads[conversion]
        for view in views:
            last = add(_in_dtype(view, conversion.result.dtype), last)
        return last

    for position in _still_needed(program, uses):
        instruction = program.instructions[position]
        operands = [
            read(uses[position, index]) if (position, index) in uses else moved[operand]
            for index, operand in enumerate(instruction.operands)
        ]
        if instruction.primitive == "loop":
            instruction = _taking(instruction, [instructions[x].spec.dtype for x in operands])
        moved[position] = add(instruction, *operands)
    program = program._replace(
        instructions=tuple(instructions),
        stores=tuple(moved[position] for position in program.stores),
        fetches=tuple(moved[position] for position in program.fetches),
    )
    return segment._replace(program=program, arguments=tuple(arguments))


def _still_needed(program: Program, uses: Uses) -> list[int]:
    needed = {*program.stores, *program.fetches}
    for position, (primitive, operands, *_) in reversed(list(enumerate(program.instructions))):
        if position in needed or primitive in ARGUMENTS:  # The arguments keep their indices.
            needed.add(position)
            needed.update(x for index, x in enumerate(operands) if (position, index) not in uses)
    return sorted(needed)


def _taking(loop: Instruction, dtypes: Sequence[np.dtype]) -> Instruction:
    """Return a loop whose body takes its arguments in these dtypes."""
    body: Program = loop.param("body")
    instructions = tuple(
        _in_dtype(i, dtypes[i.param("index")]) if i.primitive == "load" else i
        for i in body.instructions
    )
    params = dict(loop.params) | {"body": body._replace(instructions=instructions)}
    return loop._replace(params=tuple(params.items()))


def _in_dtype(instruction: Instruction, dtype: np.dtype) -> Instruction:
    return instruction._replace(spec=instruction.spec._replace(dtype=dtype))
