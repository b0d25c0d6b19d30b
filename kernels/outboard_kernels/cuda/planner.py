"""The GPU planner: a `Program` goes in, and a `Plan` of kernels and library calls comes out.

Shape primitives and elementwise ones only build lazy expressions (`views`, `expressions`). An
expression is written to memory by a statement where something needs it there (`builder`), or where
its users would pay more to recompute it than to read it. Statements are merged into kernels
(`fusion`), which get their CUDA source (`codegen`) and their temporaries' offsets (`arena`).
"""

from collections.abc import Container, Sequence
from typing import cast

from outboard_kernels.cuda import arena, attention, codegen, loops, packed
from outboard_kernels.cuda.builder import Builder
from outboard_kernels.cuda.c_syntax import C_TEMPLATES
from outboard_kernels.cuda.expressions import (
    Apply,
    Expr,
    inputs_of,
    positions_of,
    rearranged,
    reshaped,
)
from outboard_kernels.cuda.fusion import fuse, holds_too_many
from outboard_kernels.cuda.plan import (
    Command,
    Label,
    Layout,
    LibraryCall,
    Plan,
    Pointer,
    Problem,
    Region,
    Temporaries,
    Transfer,
    Undo,
)
from outboard_kernels.cuda.statements import Fused, OpaqueCall, Statement
from outboard_kernels.cuda.uses import Uses
from outboard_kernels.cuda.views import View
from outboard_kernels.dtypes import UINT64
from outboard_kernels.extents import opaque, present
from outboard_kernels.program import VIEWS, Instruction, Program, Shape, Spec

_STATUS = Spec(UINT64, (2,))

# An expression with several users is recomputed only if it is at most this long, and reads at most
# this multiple of its result's bytes. Past any of the other limits, it is written to memory.
_CHEAP_NODES, _CHEAP_TRAFFIC = 12, 1.25
_MAX_NODES, _MAX_INPUTS, _MAX_STRIDES = 32, 12, 120
_MAX_WAITING = 3  # temporaries that it keeps alive, as a sum of many gradients would


def plan(program: Program, unsupported: Container[Problem] = (), optimize: bool = True) -> Plan:
    """Plan for libraries that have an engine for every problem but the `unsupported` ones.

    Without `optimize`, each primitive is a plain kernel of its own: the reference for tests.
    """
    return _Planner(program, unsupported, optimize).plan()


class _Planner:
    def __init__(self, program: Program, unsupported: Container[Problem], optimize: bool) -> None:
        self._program = program
        self._builder = builder = Builder(program.tf32, unsupported, optimize)
        self._unsupported = unsupported
        self._optimize = optimize
        self._uses = Uses(program)
        self._exprs: list[Expr] = []
        self._feeds: dict[int, Transfer] = {}
        self._guards: list[Instruction] = []
        self._status = builder.scratch(_STATUS)
        self._in_place: dict[int, int] = {
            number: program.instructions[chain[0]].param("index")
            for number, chain in program.chains().items()
        }
        # For each argument that is updated in place, the values that read it as it is now.
        self._readers: dict[Region, list[int]] = {
            Region("load", index): [] for index in self._in_place.values()
        }
        self._last_uses = program.last_uses()
        builder.mutable.update(self._readers)

    def plan(self) -> Plan:
        program, builder = self._program, self._builder
        for position, instruction in enumerate(program.instructions):
            builder.position = position
            expr = self._build(instruction)
            if instruction.results:  # The builder has returned a list, for "result" to pick from.
                self._exprs.append(expr)
                continue
            is_lazy = isinstance(expr, Apply) or expr.source == "random"
            if is_lazy and not self._may_stay_lazy(position, expr):
                expr = builder.computed(expr)
            self._exprs.append(expr)
            for view in inputs_of(expr):
                if view.region in self._readers:
                    self._readers[view.region].append(position)
        fetches = [_transfer(builder.dense(self._detached(i))) for i in program.fetches]
        self._commit()

        status = self._own_status()
        fetched = [fetch.pointer for fetch in [*fetches, status] if fetch]
        kernels = fuse(builder.work, {pointer.region for pointer in fetched}, self._optimize)
        if status:
            zeros = View.scalar(_STATUS, bytes(UINT64.itemsize))
            clear = Statement(zeros, self._status, frozenset())
            kernels.insert(0, Fused(_STATUS.shape, None, [clear], {clear}))
        commands = [self._command(kernel, status) for kernel in kernels]
        fed = [feed.pointer for feed in self._feeds.values()]
        undo_log = tuple(
            Undo(number, builder.undoing[kernel])
            for number, kernel in enumerate(kernels)
            if isinstance(kernel, OpaqueCall) and kernel in builder.undoing
        )
        kept = [*fetched, *(pointer for _, launch in undo_log for pointer in launch.pointers)]
        temporaries = Temporaries(
            tuple(builder.scratch_sizes), arena.lifetimes(commands, fed, kept)
        )
        return Plan(
            commands=tuple(commands),
            labels=tuple(map(self._label, kernels)),
            constants=builder.constants,
            constants_bytes=builder.constants_bytes,
            feeds=self._feeds,
            fetches=tuple(fetches),
            stores=tuple(program.instructions[position].spec for position in program.stores),
            guards=tuple(self._guards),
            status=status,
            temporaries=temporaries,
            layout=self._layout(temporaries),
            in_place=self._in_place,
            undo_log=undo_log,
        )

    def _build(self, instruction: Instruction) -> Expr:
        builder, (primitive, operands, _, spec, _) = self._builder, instruction
        params = dict(instruction.params)
        if spec.size == 0:
            return builder.scratch(spec)
        if primitive == "result":
            return cast(Sequence[Expr], self._exprs[operands[0]])[params["index"]]
        if primitive in C_TEMPLATES:
            inputs = tuple(self._broadcast(operand, spec.shape) for operand in operands)
            report = self._report(instruction) if primitive == "guard" else None
            return Apply(primitive, inputs, spec.dtype, builder.position, report)
        if primitive in VIEWS:
            return self._view(instruction)
        if primitive == "load":
            return self._argument(params["index"], spec)
        if primitive == "feed":
            view = builder.scratch(spec)
            self._feeds[params["index"]] = _transfer(view)
            return view
        if primitive in attention.PRIMITIVES:
            results = attention.build(builder, primitive, *map(self._expr, operands), **params)
            return cast(Expr, results)
        for k in (0,) if primitive == "scatter_in_place" else instruction.in_place:
            self._compute_readers(inputs_of(self._expr(operands[k]))[0].region)
        if primitive == "loop":
            results = loops.build(builder, self._plan_body, *map(self._expr, operands), **params)
            return cast(Expr, results)
        if build := packed.PRIMITIVES.get(primitive):
            return build(builder, spec, *map(self._expr, operands), **params)
        return getattr(builder, primitive)(spec, *map(self._expr, operands), **params)

    def _layout(self, temporaries: Temporaries) -> Layout:
        """Lay out for the present sizes. `arena.Layouts` does it for others, with headroom."""
        return arena.lay_out(temporaries.lifetimes, *map(present, temporaries.sizes))

    def _own_status(self) -> Transfer | None:
        return _transfer(self._status) if self._guards else None

    def _argument(self, index: int, spec: Spec) -> View:
        return View.dense(Region("load", index), spec)

    def _plan_body(self, body: Program, arguments: Sequence[View]) -> Plan:
        plan = _BodyPlanner(body, self, arguments).plan()
        self._builder.constants_bytes = plan.constants_bytes
        return plan._replace(guards=(), undo_log=())

    def _compute_readers(self, region: Region) -> None:
        """Compute each lazy value that reads the region, and that is needed after it is written."""
        now = self._builder.position
        for position in dict.fromkeys(self._readers[region]):
            x = self._expr(position)
            if self._last_uses[position] > now and region in (v.region for v in inputs_of(x)):
                self._exprs[position] = self._builder.computed(x)
        self._readers[region] = []

    def _view(self, instruction: Instruction) -> Expr:
        (operand,), shape, param = instruction.operands, instruction.spec.shape, instruction.param
        x = self._expr(operand)
        match instruction.primitive:
            case "broadcast":
                return self._broadcast(operand, shape)
            case "transpose":
                return rearranged(x, lambda view: view.transpose(param("axes")))
            case "slice":
                return rearranged(x, lambda v: v.slice(param("starts"), param("steps"), shape))
            case "windows":
                return self._builder.repeatable(x).windows(
                    shape, param("strides"), param("dilations")
                )
        return reshaped(x, shape) or View.dense(self._copy(x).region, instruction.spec)

    def _expr(self, position: int) -> Expr:
        expr = self._exprs[position]
        while successor := self._builder.successors.get(expr):
            expr = successor
        return expr

    def _broadcast(self, position: int, shape: Shape) -> Expr:
        x = self._expr(position)
        if x.shape == shape:
            return x
        if x.spec.size < Spec(x.dtype, shape).size:
            x = self._builder.repeatable(x)
        return rearranged(x, lambda view: view.broadcast(shape))

    def _may_stay_lazy(self, position: int, expr: Expr) -> bool:
        if not self._optimize or (isinstance(expr, Apply) and expr.reports_to):
            return False  # A guard must check every element, even if its users read only some.
        inputs, nodes = inputs_of(expr), len(positions_of(expr))
        strides = len(inputs) * (len(expr.shape) + 1)
        if nodes > _MAX_NODES or len(inputs) > _MAX_INPUTS or strides > _MAX_STRIDES:
            return False
        waiting = {view.region: view.traffic for view in inputs if view.region.space == "scratch"}
        if holds_too_many(_MAX_WAITING, *waiting.values()):
            return False
        if self._uses.count(position) == 1:
            return not self._uses.is_result(position)
        return (
            not self._uses.need_memory(position)
            and nodes <= _CHEAP_NODES
            and all(view.source != "random" for view in inputs)
            and _reads_little(expr.spec.nbytes, *(view.traffic for view in inputs))
        )

    def _detached(self, position: int) -> Expr:
        """Return a result, copied if it reads an argument, which a store might overwrite."""
        self._builder.position = position
        x = self._expr(position)
        is_at_risk = any(view.region.space == "load" for view in inputs_of(x))
        return self._copy(x) if is_at_risk else x

    def _copy(self, x: Expr) -> View:
        return self._builder.computed(x, tuple(range(len(x.shape))))

    def _commit(self) -> None:
        """Copy results to their stores. Fusion removes the copy wherever that is safe."""
        program, builder = self._program, self._builder
        numbers = (number for number in range(len(program.stores)) if number not in self._in_place)
        results = {number: self._detached(program.stores[number]) for number in numbers}
        for number, x in results.items():
            builder.position = program.stores[number]
            argument = program.overwrites[number] if program.overwrites else None
            overwritten = None if argument is None else Region("load", argument)
            builder.write(x, View.dense(Region("store", number), x.spec), overwritten)

    def _report(self, guard: Instruction) -> tuple[Pointer, int]:
        self._guards.append(guard)
        return self._status.pointer, len(self._guards)

    def _command(self, kernel: Fused | OpaqueCall, status: Transfer | None) -> Command:
        if isinstance(kernel, OpaqueCall):
            return kernel.command
        return codegen.generate(kernel, status.pointer if status else None, self._optimize)

    def _label(self, kernel: Fused | OpaqueCall) -> Label:
        if isinstance(kernel, OpaqueCall):
            (position,) = kernel.positions
            instruction = self._program.instructions[position]
            if isinstance(call := kernel.command, LibraryCall):  # It may be one part of attention.
                sizes = (self._builder.scratch_sizes[region.number] for region in kernel.outputs)
                return Label((position,), call.problem.library, _total(*sizes))
            results = instruction.results or [instruction.spec]
            if instruction.primitive == "scatter_in_place":  # It writes only its updates.
                results = [self._program.instructions[instruction.operands[2]].spec]
            return Label((position,), instruction.primitive, _total(*(x.nbytes for x in results)))
        positions = sorted(frozenset().union(*(stmt.positions for stmt in kernel.stmts)))
        is_copy = all(isinstance(t.expr, View) and not t.reduction for t in kernel.stmts)
        kind = "copy" if is_copy else "fused"
        if len(positions) == 1 and not is_copy:
            kind = self._program.instructions[positions[0]].primitive
        written = [stmt.target.traffic for stmt in kernel.stmts if stmt in kernel.stored]
        return Label(tuple(positions), kind, _total(*written))


class _BodyPlanner(_Planner):
    """Plans a loop's body, which adds its guards and its constants to those of the plan around it.

    The body writes only to that plan's temporaries, so a failed guard need not stop its stores.
    """

    def __init__(self, body: Program, outer: _Planner, arguments: Sequence[View]) -> None:
        super().__init__(body, outer._unsupported, outer._optimize)
        self._arguments = arguments
        self._guards, self._status = outer._guards, View.dense(Region("status", 0), _STATUS)
        self._builder.constants_bytes = outer._builder.constants_bytes
        for number, store in enumerate(body.stores):  # What a trip leaves alone needs no copy.
            if body.instructions[store][:3] == ("load", (), (("index", body.overwrites[number]),)):
                self._in_place[number] = number

    def _layout(self, temporaries: Temporaries) -> Layout:
        return arena.lay_out(temporaries.lifetimes, *temporaries.sizes)

    def _own_status(self) -> None:
        return None

    def _argument(self, index: int, spec: Spec) -> View:
        return self._arguments[index]


def _transfer(view: View) -> Transfer:
    return Transfer(view.pointer, view.spec)


@opaque
def _reads_little(result_bytes: int, *input_bytes: int) -> bool:
    return sum(input_bytes) <= _CHEAP_TRAFFIC * result_bytes


@opaque
def _total(*sizes: int) -> int:
    return sum(sizes)
