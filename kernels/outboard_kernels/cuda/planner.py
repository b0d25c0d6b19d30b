"""Turns a program into a plan, fusing elementwise primitives on the way.

An elementwise instruction joins the open groups of its operands. A group becomes a kernel only
when something outside it needs one of its values, so no group can depend on a later one.
"""

from dataclasses import dataclass, field

from outboard_kernels.cuda import arena, codegen
from outboard_kernels.cuda.builder import Builder
from outboard_kernels.cuda.codegen import EXPRESSIONS, Formula, Term
from outboard_kernels.cuda.plan import Plan, Pointer, Region, Transfer
from outboard_kernels.cuda.views import View
from outboard_kernels.dtypes import UINT64
from outboard_kernels.program import Instruction, Program, Shape, Spec

# CUDA allows 4 KB of parameters: 512 of ours, less those that a reduction needs for itself.
_MAX_PARAMETERS = 440
_STATUS = Spec(UINT64, (2,))


def plan(program: Program) -> Plan:
    return _Planner(program).plan()


@dataclass(eq=False)
class _Group:
    """Elementwise instructions of one shape that will be one kernel."""

    shape: Shape
    members: list[int] = field(default_factory=list)
    parameters: int = 0  # at most


class _Planner:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._instructions = program.instructions
        self._builder = Builder(program.tf32)
        self._views: dict[int, View] = {}
        self._open: dict[int, _Group] = {}  # by member
        self._feeds: dict[int, Transfer] = {}
        self._guards: list[Instruction] = []
        self._status: View | None = None
        self._users: list[set[int]] = [set() for _ in program.instructions]
        for position, instruction in enumerate(program.instructions):
            for operand in instruction.operands:
                self._users[operand].add(position)
        for result in program.stores + program.fetches:
            self._users[result].add(len(program.instructions))

    def plan(self) -> Plan:
        builder = self._builder
        for position, instruction in enumerate(self._instructions):
            if instruction.spec.size == 0:
                self._views[position] = builder.scratch(instruction.spec)
            elif instruction.primitive in EXPRESSIONS:
                self._fuse(position, instruction)
            else:
                self._views[position] = self._build(position, instruction)
        stores = [self._detached(position) for position in self._program.stores]
        fetches = [_transfer(builder.dense(self._detached(i))) for i in self._program.fetches]
        while self._open:  # guards that only empty results depend on
            self._emit(next(iter(self._open.values())))

        status = _transfer(self._status) if self._status else None
        for number, view in enumerate(stores):
            if view.spec.size:
                target = View.dense(Region("store", number), view.spec)
                builder.steps.append(codegen.copy(view, target, status.pointer if status else None))
        offsets, scratch_bytes = arena.lay_out(
            builder.scratch_sizes,
            builder.steps,
            fed=[feed.pointer for feed in self._feeds.values()],
            fetched=[fetch.pointer for fetch in [*fetches, status] if fetch],
        )
        return Plan(
            steps=tuple(builder.steps),
            constants=bytes(builder.constants),
            feeds=self._feeds,
            fetches=tuple(fetches),
            stores=tuple(view.spec for view in stores),
            guards=tuple(self._guards),
            status=status,
            scratch_offsets=offsets,
            scratch_bytes=scratch_bytes,
        )

    def _build(self, position: int, instruction: Instruction) -> View:
        spec, params = instruction.spec, dict(instruction.params)
        match instruction.primitive:
            case "load":
                return View.dense(Region("load", params["index"]), spec)
            case "feed":
                view = self._builder.scratch(spec)
                self._feeds[params["index"]] = _transfer(view)
                return view
            case "reduce":
                formula = self._reduced_formula(position, instruction.operands[0])
                return self._builder.reduce(spec, formula, params["operation"], params["axes"])
        operands = [self._view(operand) for operand in instruction.operands]
        return getattr(self._builder, instruction.primitive)(spec, *operands, **params)

    def _view(self, position: int) -> View:
        """Where a value lies, once the kernel that computes it has been emitted."""
        if group := self._open.get(position):
            self._emit(group)
        return self._views[position]

    def _emit(self, group: _Group) -> None:
        escaping = self._escaping(group)
        formula, numbers = self._close(group)
        for member in escaping:
            self._views[member] = self._builder.scratch(self._instructions[member].spec)
        outputs = {numbers[member]: self._views[member] for member in escaping}
        self._builder.steps.append(codegen.elementwise(formula, outputs))

    def _detached(self, position: int) -> View:
        """A result in memory that no store overwrites, as one may an argument's."""
        view = self._view(position)
        if view.region.space == "load":
            return self._builder.copy(view, self._builder.scratch(view.spec))
        return view

    def _fuse(self, position: int, instruction: Instruction) -> None:
        shape = instruction.spec.shape
        cost = (len(instruction.operands) + 1) * (len(shape) + 1) + 2
        group = _Group(shape, [position], cost)
        for operand in instruction.operands:
            other = self._open.get(operand)
            if other is None or other is group:
                continue
            if other.shape == shape and other.parameters + group.parameters <= _MAX_PARAMETERS:
                group.members += other.members
                group.parameters += other.parameters
                self._open.update(dict.fromkeys(other.members, group))
            else:
                self._emit(other)
        self._open[position] = group

    def _reduced_formula(self, position: int, operand: int) -> Formula:
        """Let a reduction compute its operand on the fly, if nothing else needs any part of it."""
        group = self._open.get(operand)
        if group and self._users[operand] == {position} and self._escaping(group) == [operand]:
            return self._close(group)[0]
        return Formula((self._view(operand),))

    def _escaping(self, group: _Group) -> list[int]:
        members = set(group.members)
        return sorted(member for member in members if not self._users[member] <= members)

    def _close(self, group: _Group) -> tuple[Formula, dict[int, int]]:
        """A group's formula, and the number that each position has in it."""
        members = sorted(group.members)
        for member in members:
            del self._open[member]
        operands = (operand for m in members for operand in self._instructions[m].operands)
        inputs = [operand for operand in dict.fromkeys(operands) if operand not in members]
        numbers = {position: number for number, position in enumerate(inputs + members)}
        terms = tuple(
            Term(
                instruction.primitive,
                tuple(numbers[operand] for operand in instruction.operands),
                instruction.spec.dtype,
                self._report(instruction) if instruction.primitive == "guard" else None,
            )
            for instruction in map(self._instructions.__getitem__, members)
        )
        views = tuple(self._views[position].broadcast(group.shape) for position in inputs)
        return Formula(views, terms), numbers

    def _report(self, guard: Instruction) -> tuple[Pointer, int]:
        if self._status is None:
            zeros = self._builder.constant(_STATUS, data=bytes(_STATUS.nbytes), spec=_STATUS)
            self._status = self._builder.copy(zeros, self._builder.scratch(_STATUS))
        self._guards.append(guard)
        return self._status.pointer, len(self._guards)


def _transfer(view: View) -> Transfer:
    return Transfer(view.pointer, view.spec)
