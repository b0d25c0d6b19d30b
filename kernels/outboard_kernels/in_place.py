"""Finds the stores that change only a part of their argument, and makes them write in place.

Such a store is computed from the argument by a chain of reshapes and scatters. Each of those
scatters becomes a "scatter_in_place". Its fourth operand is a gather of what it overwrites, from
which a back end undoes it if the run fails.
"""

from collections.abc import Collection, Sequence

from outboard_kernels.program import ALIASING, Instruction, Program


def with_updates_in_place(program: Program) -> Program:
    chains = program.chains("scatter").values()
    if not chains:
        return program
    instructions = program.instructions
    all_scatters = [
        [k for k in chain if instructions[k].primitive == "scatter"] for chain in chains
    ]
    indices = [instructions[k].operands[1] for scatters in all_scatters for k in scatters]
    users = _users(program, kept=indices)  # Undoing a write needs its indices.
    writes: set[int] = set()
    copied: set[int] = set()
    for chain, scatters in zip(chains, all_scatters, strict=True):
        late = {
            position
            for version, write in zip([chain[0], *scatters], scatters, strict=False)
            for position in _read_too_late(instructions, users, version, write)
        }
        logged = [instructions[write].operands[2] for write in scatters]
        extra = sum(instructions[position].spec.nbytes for position in (*logged, *late))
        # If it is not in place, each scatter copies the whole tensor.
        if late.isdisjoint(chain) and extra < len(scatters) * instructions[chain[0]].spec.nbytes:
            writes.update(scatters)
            copied |= late
    return _rebuilt(program, writes, copied)


def _users(program: Program, kept: Sequence[int]) -> list[list[int]]:
    """Return the users of each value. The program's end uses its results, and the `kept` values."""
    users: list[list[int]] = [[] for _ in program.instructions]
    for position, instruction in enumerate(program.instructions):
        for operand in dict.fromkeys(instruction.operands):
            users[operand].append(position)
    for result in (*program.stores, *program.fetches, *kept):
        users[result].append(len(users))
    return users


def _read_too_late(
    instructions: Sequence[Instruction], users: Sequence[list[int]], version: int, write: int
) -> list[int]:
    """Return the values that may share memory with `version`, and that the write would spoil."""
    late, pending, seen = [], [version], set()
    while pending:
        if (position := pending.pop()) in seen:
            continue
        seen.add(position)
        if max(users[position]) > write or position in instructions[write].operands[1:]:
            late.append(position)
            continue
        for user in users[position]:
            instruction = instructions[user]
            if instruction.results:  # A loop may pass an operand through, as one of its results.
                pending += users[user]
            elif instruction.primitive in ALIASING and instruction.operands[0] == position:
                pending.append(user)
    return late


def _rebuilt(program: Program, writes: Collection[int], copied: Collection[int]) -> Program:
    """Return the program with these scatters in place, and these values in memory of their own."""
    instructions: list[Instruction] = []
    moved: list[int] = []  # the new position of each old one
    for position, (primitive, operands, params, spec, origin) in enumerate(program.instructions):
        operands = tuple([moved[operand] for operand in operands])
        if position in writes:
            axis, picked = ("axis", dict(params)["axis"]), instructions[operands[2]].spec
            instructions.append(Instruction("gather", operands[:2], (axis,), picked, origin))
            primitive, operands = "scatter_in_place", (*operands, len(instructions) - 1)
        instructions.append(Instruction(primitive, operands, params, spec, origin))
        if position in copied:
            instructions.append(Instruction("clone", (len(instructions) - 1,), (), spec, origin))
        moved.append(len(instructions) - 1)
    return program._replace(
        instructions=tuple(instructions),
        stores=tuple([moved[store] for store in program.stores]),
        fetches=tuple([moved[fetch] for fetch in program.fetches]),
    )
