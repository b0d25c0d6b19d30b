"""Turns a program into a plan.

Elementwise primitives and views only build formulas. A formula becomes a task where something
needs its value in memory, or where several users would each pay more to compute it again than to
read it. Tasks are then fused into kernels.
"""

from collections.abc import Collection

from outboard_kernels.cuda import arena, codegen
from outboard_kernels.cuda.builder import Builder
from outboard_kernels.cuda.expressions import EXPRESSIONS
from outboard_kernels.cuda.formulas import (
    Formula,
    Term,
    inputs_of,
    positions_of,
    rearranged,
    reshaped,
)
from outboard_kernels.cuda.fusion import fuse, holds_too_many
from outboard_kernels.cuda.plan import (
    ConvolutionProblem,
    Convolve,
    Gemm,
    Note,
    Plan,
    Pointer,
    Region,
    Step,
    Transfer,
)
from outboard_kernels.cuda.tasks import Call, Fused, Task
from outboard_kernels.cuda.uses import VIEWS, Uses
from outboard_kernels.cuda.views import View
from outboard_kernels.dtypes import UINT64
from outboard_kernels.program import Instruction, Program, Shape, Spec

_STATUS = Spec(UINT64, (2,))

# A formula's bounds. Past the first two it is not computed again, and past the others not extended.
_CHEAP_TERMS, _CHEAP_TRAFFIC = 12, 1.25  # times the bytes of its result
_MAX_TERMS, _MAX_INPUTS, _MAX_STRIDES = 32, 12, 120
_MAX_WAITING = 3  # temporaries that it keeps alive, as a sum of many gradients would


def plan(
    program: Program, unsupported: Collection[ConvolutionProblem] = (), optimize: bool = True
) -> Plan:
    """Plan for a cuDNN that has an engine for every problem but the `unsupported` ones.

    Without `optimize`, each primitive is a plain kernel of its own: the reference for tests.
    """
    builder = Builder(program.tf32, frozenset(unsupported), optimize)
    return _Planner(program, builder, optimize).plan()


class _Planner:
    def __init__(self, program: Program, builder: Builder, optimize: bool) -> None:
        self._program = program
        self._builder = builder
        self._optimize = optimize
        self._uses = Uses(program)
        self._formulas: list[Formula] = []
        self._feeds: dict[int, Transfer] = {}
        self._guards: list[Instruction] = []
        self._status = builder.scratch(_STATUS)

    def plan(self) -> Plan:
        program, builder = self._program, self._builder
        for position, instruction in enumerate(program.instructions):
            builder.position = position
            formula = self._build(instruction)
            is_lazy = isinstance(formula, Term) or formula.source == "random"
            if is_lazy and not self._may_stay_lazy(position, formula):
                formula = builder.computed(formula)
            self._formulas.append(formula)
        fetches = [_transfer(builder.dense(self._detached(i))) for i in program.fetches]
        self._commit()

        status = _transfer(self._status) if self._guards else None
        fetched = [fetch.pointer for fetch in [*fetches, status] if fetch]
        kernels = fuse(builder.work, {pointer.region for pointer in fetched}, self._optimize)
        if status:
            zeros = View.scalar(_STATUS, bytes(UINT64.itemsize))
            clear = Task(zeros, self._status, frozenset())
            kernels.insert(0, Fused(_STATUS.shape, None, [clear], {clear}))
        steps = [self._step(kernel, status) for kernel in kernels]
        fed = [feed.pointer for feed in self._feeds.values()]
        return Plan(
            steps=tuple(steps),
            notes=tuple(map(self._note, kernels)),
            constants=builder.constants,
            constants_bytes=builder.constants_bytes,
            feeds=self._feeds,
            fetches=tuple(fetches),
            stores=tuple(program.instructions[position].spec for position in program.stores),
            guards=tuple(self._guards),
            status=status,
            layout=arena.lay_out(builder.scratch_sizes, steps, fed, fetched),
        )

    def _build(self, instruction: Instruction) -> Formula:
        builder, (primitive, operands, _, spec, _) = self._builder, instruction
        params = dict(instruction.params)
        if spec.size == 0:
            return builder.scratch(spec)
        if primitive in EXPRESSIONS:
            terms = tuple(self._broadcast(operand, spec.shape) for operand in operands)
            report = self._report(instruction) if primitive == "guard" else None
            return Term(primitive, terms, spec.dtype, builder.position, report)
        if primitive in VIEWS:
            return self._view(instruction)
        if primitive == "load":
            return View.dense(Region("load", params["index"]), spec)
        if primitive == "feed":
            view = builder.scratch(spec)
            self._feeds[params["index"]] = _transfer(view)
            return view
        return getattr(builder, primitive)(spec, *map(self._formula, operands), **params)

    def _view(self, instruction: Instruction) -> Formula:
        (operand,), shape, param = instruction.operands, instruction.spec.shape, instruction.param
        x = self._formula(operand)
        match instruction.primitive:
            case "broadcast":
                return self._broadcast(operand, shape)
            case "transpose":
                return rearranged(x, lambda view: view.transpose(param("axes")))
            case "slice":
                return rearranged(
                    x, lambda view: view.slice(param("starts"), param("steps"), shape)
                )
            case "windows":
                return self._repeatable(x).windows(shape, param("strides"), param("dilations"))
        return reshaped(x, shape) or View.dense(self._copy(x).region, instruction.spec)

    def _formula(self, position: int) -> Formula:
        formula = self._formulas[position]
        while successor := self._builder.successors.get(formula):
            formula = successor
        return formula

    def _broadcast(self, position: int, shape: Shape) -> Formula:
        x = self._formula(position)
        if x.shape == shape:
            return x
        if x.spec.size < Spec(x.dtype, shape).size:
            x = self._repeatable(x)
        return rearranged(x, lambda view: view.broadcast(shape))

    def _repeatable(self, x: Formula) -> View:
        """For a user who reads each element many times."""
        return x if isinstance(x, View) and x.source != "random" else self._builder.computed(x)

    def _may_stay_lazy(self, position: int, formula: Formula) -> bool:
        if not self._optimize or (isinstance(formula, Term) and formula.reports_to):
            return False  # a guard must see every element, whatever a user takes of them
        inputs, terms = inputs_of(formula), len(positions_of(formula))
        strides = len(inputs) * (len(formula.shape) + 1)
        if terms > _MAX_TERMS or len(inputs) > _MAX_INPUTS or strides > _MAX_STRIDES:
            return False
        waiting = {view.region: view.traffic for view in inputs if view.region.space == "scratch"}
        if holds_too_many(waiting.values(), _MAX_WAITING):
            return False
        if self._uses.count(position) == 1:
            return not self._uses.is_result(position)
        return (
            not self._uses.need_memory(position)
            and terms <= _CHEAP_TERMS
            and all(view.source != "random" for view in inputs)
            and sum(view.traffic for view in inputs) <= _CHEAP_TRAFFIC * formula.spec.nbytes
        )

    def _detached(self, position: int) -> Formula:
        """A result in memory that no store overwrites, as one may an argument's."""
        self._builder.position = position
        x = self._formula(position)
        is_at_risk = any(view.region.space == "load" for view in inputs_of(x))
        return self._copy(x) if is_at_risk else x

    def _copy(self, x: Formula) -> View:
        return self._builder.computed(x, tuple(range(len(x.shape))))

    def _commit(self) -> None:
        """Copy results to their stores. Fusion spares the copy wherever that is safe."""
        program, builder = self._program, self._builder
        results = [self._detached(position) for position in program.stores]
        for number, x in enumerate(results):
            builder.position = program.stores[number]
            argument = program.overwrites[number] if program.overwrites else None
            overwritten = None if argument is None else Region("load", argument)
            builder.write(x, View.dense(Region("store", number), x.spec), overwritten)

    def _report(self, guard: Instruction) -> tuple[Pointer, int]:
        self._guards.append(guard)
        return self._status.pointer, len(self._guards)

    def _step(self, kernel: Fused | Call, status: Transfer | None) -> Step:
        if isinstance(kernel, Call):
            return kernel.step
        return codegen.generate(kernel, status.pointer if status else None, self._optimize)

    def _note(self, kernel: Fused | Call) -> Note:
        if isinstance(kernel, Call):
            (position,) = kernel.positions
            instruction = self._program.instructions[position]
            library = {Gemm: "cuBLAS", Convolve: "cuDNN"}.get(type(kernel.step))
            return Note((position,), library or instruction.primitive, instruction.spec.nbytes)
        positions = sorted(frozenset().union(*(task.positions for task in kernel.tasks)))
        is_copy = all(isinstance(t.formula, View) and not t.reduction for t in kernel.tasks)
        kind = "copy" if is_copy else "fused"
        if len(positions) == 1 and not is_copy:
            kind = self._program.instructions[positions[0]].primitive
        return Note(tuple(positions), kind, sum(task.target.traffic for task in kernel.stored))


def _transfer(view: View) -> Transfer:
    return Transfer(view.pointer, view.spec)
