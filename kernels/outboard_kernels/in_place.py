"""Finds the stores that change only a part of their argument, and makes them write in place.

Such a store is computed from the argument by a chain of reshapes and scatters. Each of those
scatters becomes a "scatter_in_place". Its fourth operand is a gather of what it overwrites, from
which a back end undoes it if the run fails.

In a loop's body, a chain may also pass through an inner loop that writes to its state, which then
stays where it is. Nothing could undo that, so an outermost loop works on a copy.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from outboard_kernels.program import ALIASING, Instruction, Program


class _Write(NamedTuple):
    position: int  # of a scatter or a loop
    operand: int  # which of its operands it overwrites


class _Update(NamedTuple):
    """The writes that lead from an argument to its store."""

    writes: list[_Write]
    late: set[int]  # the values that share the argument's memory, and that a write would spoil
    too_early: set[int]  # the writes after which the whole of an older value is still needed


def with_updates_in_place(program: Program, is_body: bool = False) -> Program:
    updates = _updates(program, is_body)
    if too_early := {write for update in updates for write in update.too_early}:
        updates = _updates(program := _postponed(program, too_early), is_body)
    chosen = [update for update in updates if _pays(update, program.instructions)]
    writes = [write for update in chosen for write in update.writes]
    late = {position for update in chosen for position in update.late}
    return _rebuilt(program, range(len(program.instructions)), writes, late) if chosen else program


def _updates(program: Program, is_body: bool) -> list[_Update]:
    instructions = program.instructions
    chains = program.chains("scatter", lambda loop: loop.param("body").chains() if is_body else ())
    if not chains:
        return []
    steps = [[k for k in c if instructions[k].primitive != "reshape"] for c in chains.values()]
    changes = (instructions[position] for versions in steps for position in versions)
    # Undoing a scatter needs its indices.
    users = _users(program, kept=[x.operands[1] for x in changes if x.primitive == "scatter"])
    updates = []
    for chain, versions in zip(chains.values(), steps, strict=True):
        writes = [_write_behind(instructions, version) for version in versions[1:]]
        update, whole = _Update(writes, set(), set()), set(chain)
        for version, write in zip(versions, writes, strict=False):
            update.late.update(late := _read_too_late(instructions, users, version, write))
            if not whole.isdisjoint(late):
                update.too_early.add(write.position)
        updates.append(update)
    return updates


def _write_behind(instructions: Sequence[Instruction], version: int) -> _Write:
    result = instructions[version]
    if result.primitive == "scatter":
        return _Write(version, 0)
    return _Write(result.operands[0], result.param("index"))


def _pays(update: _Update, instructions: Sequence[Instruction]) -> bool:
    """Whether the undo log and the copies of late values are less than a copy for each write."""
    writes = [(instructions[position], operand) for position, operand in update.writes]
    logged = [write.operands[2] for write, _ in writes if write.primitive == "scatter"]
    nbytes = sum(instructions[position].spec.nbytes for position in (*logged, *update.late))
    copies = sum(instructions[write.operands[operand]].spec.nbytes for write, operand in writes)
    return not update.too_early and nbytes < copies


def _postponed(program: Program, writes: Collection[int]) -> Program:
    """Move each of these writes, with all that depends on it, behind all that does not."""
    depths: list[int] = []  # for each value, the most of these writes on any path to it
    for position, instruction in enumerate(program.instructions):
        depth = max([depths[operand] for operand in instruction.operands], default=0)
        depths.append(depth + (position in writes))
    return _rebuilt(program, sorted(range(len(depths)), key=depths.__getitem__))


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
    instructions: Sequence[Instruction], users: Sequence[list[int]], version: int, write: _Write
) -> list[int]:
    """Return the values that may share memory with `version`, and that the write would spoil."""
    late, pending, seen = [], [version], set()
    others = list(instructions[write.position].operands)
    del others[write.operand]
    while pending:
        if (position := pending.pop()) in seen:
            continue
        seen.add(position)
        if max(users[position]) > write.position or position in others:
            late.append(position)
            continue
        for user in users[position]:
            if user == write.position:
                continue
            instruction = instructions[user]
            if instruction.results:  # A loop may pass an operand through, as one of its results.
                pending += users[user]
            elif instruction.primitive in ALIASING and instruction.operands[0] == position:
                pending.append(user)
    return late


def _rebuilt(
    program: Program,
    order: Sequence[int],
    writes: Collection[_Write] = (),
    late: Collection[int] = (),
) -> Program:
    """Return the program in this order, with the writes in place and the late values cloned."""
    instructions: list[Instruction] = []
    moved: dict[int, int] = {}  # the new position of each old one
    overwritten: defaultdict[int, list[int]] = defaultdict(list)
    for position, operand in writes:
        overwritten[position].append(operand)
    for position in order:
        primitive, operands, params, spec, origin = program.instructions[position]
        operands = tuple([moved[operand] for operand in operands])
        if position in overwritten and primitive == "loop":
            params = (*params, ("in_place", tuple(overwritten[position])))
        elif position in overwritten:
            axis, picked = ("axis", dict(params)["axis"]), instructions[operands[2]].spec
            instructions.append(Instruction("gather", operands[:2], (axis,), picked, origin))
            primitive, operands = "scatter_in_place", (*operands, len(instructions) - 1)
        instructions.append(Instruction(primitive, operands, params, spec, origin))
        if position in late:
            instructions.append(Instruction("clone", (len(instructions) - 1,), (), spec, origin))
        moved[position] = len(instructions) - 1
    return program._replace(
        instructions=tuple(instructions),
        stores=tuple([moved[store] for store in program.stores]),
        fetches=tuple([moved[fetch] for fetch in program.fetches]),
    )
