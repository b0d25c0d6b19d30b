"""Compiles a template's programs, with a new plan only where the planner would choose otherwise."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from outboard_kernels.backend import Requester
from outboard_kernels.cpu.memory import require_host_memory
from outboard_kernels.cuda.arena import Layouts
from outboard_kernels.cuda.context import Context
from outboard_kernels.cuda.executable import CudaExecutable, kernel_sources
from outboard_kernels.cuda.plan import Plan, Problem, Repeat, Temporaries
from outboard_kernels.cuda.plan_templates import PlanTemplate
from outboard_kernels.cuda.sections import sections
from outboard_kernels.cuda.tuning import Tuner, plan_with_engines
from outboard_kernels.extents import leaves
from outboard_kernels.program import Program
from outboard_kernels.templates import Blank, Filler, Sizes, Template, filled

# A template needs several plans if a reduction is split past some length, or attention is cut into
# more blocks.
_PLANS_PER_TEMPLATE = 16
_BYTES_PER_COMMAND = 4000  # Its source and its Python objects take this.


class _Kept:
    """A plan template, with the work on it that holds for any sizes."""

    def __init__(self, template: PlanTemplate) -> None:
        self.template, plan = template, template.plan
        self.binaries: Mapping[str, bytes] | None = None  # A plan that lacks an engine needs none.
        self.nbytes = _BYTES_PER_COMMAND * len([*plan.all_commands()])
        self.sections = sections(plan.commands)
        self.problems = Filler(tuple(plan.problems), len(template.sizes))
        self._layouts = Layouts(plan)
        # A filler looks into tuples only, and the layout takes the place of the temporaries.
        rest = plan._replace(temporaries=Temporaries((), ()))
        self._fill = Filler((rest, tuple(plan.feeds.items())), len(template.sizes))

    def filled(self, sizes: Sizes) -> Plan:
        plan, feeds = self._fill(sizes)
        return plan._replace(feeds=dict(feeds), layout=self._layouts.for_sizes(sizes))


@dataclass
class _Sized:
    """A plan template with a size for each of its blanks."""

    kept: _Kept
    sizes: Sizes

    @functools.cached_property
    def problems(self) -> list[Problem]:
        return list(self.kept.problems(self.sizes))

    def suits(self, unsupported: Sequence[Problem]) -> bool:
        """Return whether the plan does without these problems, and without no others."""
        avoided = filled(self.kept.template.avoided, self.sizes)
        return {*avoided} <= {*unsupported} and {*unsupported}.isdisjoint(self.problems)


class CudaTemplateCompiler:
    def __init__(self, template: Template, context: Context, tuner: Tuner, optimize: bool) -> None:
        self._program = template.program
        self._slots = sorted({blank.slot for blank in leaves(template.forms, Blank)})
        self._context = context
        self._tuner = tuner
        self._optimize = optimize
        self._kept: tuple[_Kept, ...] = ()  # the most recently used first

    @property
    def nbytes(self) -> int:
        return sum(kept.nbytes for kept in self._kept)

    def __call__(self, program: Program, sizes: Sizes, requester: Requester) -> CudaExecutable:
        sized, engines = plan_with_engines(
            functools.partial(self._plan, {slot: sizes[slot] for slot in self._slots}, requester),
            lambda problem: self._tuner.engine_for(problem, requester),
        )
        kept = sized.kept
        plan = kept.filled(sized.sizes)
        kept.binaries = kept.binaries or self._load(plan, requester)
        constants = functools.partial(_gather_constants, program, plan)
        return CudaExecutable(self._context, plan, kept.binaries, engines, kept.sections, constants)

    def _plan(
        self, sizes: Mapping[int, object], requester: Requester, unsupported: Sequence[Problem]
    ) -> _Sized:
        for kept in self._kept:
            recording = kept.template.recording
            replayed = recording and recording.replay([*sizes.values()])
            if replayed is not None and (sized := _Sized(kept, replayed)).suits(unsupported):
                break
        else:
            compiler = self._context.driver.compiler
            template = compiler.plan(self._program, sizes, unsupported, self._optimize, requester)
            with requester.waiting():
                sized = _Sized(_Kept(template), template.sizes)
        others = [kept for kept in self._kept if kept is not sized.kept]
        self._kept = (sized.kept, *others[: _PLANS_PER_TEMPLATE - 1])
        return sized

    def _load(self, plan: Plan, requester: Requester) -> Mapping[str, bytes]:
        binaries = self._context.driver.compiler.compile(kernel_sources(plan), requester)
        # A run would load the kernels too, but all at once, with no yield point in between.
        for binary in binaries.values():
            requester.yield_point()
            with self._context.exclusive():
                self._context.modules.load([binary])
        return binaries


def _gather_constants(program: Program, plan: Plan) -> np.ndarray | None:
    if not plan.constants_bytes:
        return None
    require_host_memory(plan.constants_bytes)
    block = np.zeros(plan.constants_bytes, np.uint8)
    _place_constants(program, plan, block)
    return block


def _place_constants(program: Program, plan: Plan, block: np.ndarray) -> None:
    for position, offset in plan.constants.items():
        data = np.frombuffer(program.instructions[position].param("data"), np.uint8)
        block[offset : offset + len(data)] = data
    for command, label in zip(plan.commands, plan.labels, strict=True):
        if isinstance(command, Repeat):
            body = program.instructions[label.positions[0]].param("body")
            _place_constants(body, command.body, block)
