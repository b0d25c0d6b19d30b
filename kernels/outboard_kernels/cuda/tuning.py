"""Autotuning: picks the fastest correct engine among cuDNN's first suggestions for a problem.

Convolutions that differ only a little in their batch or their lengths are a family. One of them is
tried, and the others take the engine of the same name.
"""

import functools
import logging
import math
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Protocol, TypeVar

from cachetools import LRUCache

from outboard_kernels.backend import DeviceFailed, Requester
from outboard_kernels.cuda.context import Context
from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.plan import AttentionProblem, ConvolutionProblem, Gemm, Problem
from outboard_kernels.cuda.trial import Trial

logger = logging.getLogger("outboard")

_CANDIDATES = 8
_REMEMBERED = 1024
# With fewer multiplications no engine is slow; with more, timing would keep others waiting.
_WORTH_TIMING = range(10**7, 10**11)
# A later suggestion must be clearly faster, so that the choice rarely differs after a restart.
_MARGIN = 0.9


class _HasProblems(Protocol):
    @property
    def problems(self) -> list[Problem]: ...


_Plan = TypeVar("_Plan", bound=_HasProblems)


def plan_with_engines(
    plan: Callable[[list[Problem]], _Plan], engine_for: Callable[[Problem], Engine | None]
) -> tuple[_Plan, dict[Problem, Engine]]:
    """Return a plan and its engines. `plan` is called again without the problems that have none."""
    unsupported: list[Problem] = []
    while True:
        attempt = plan(unsupported)
        engines = {p: engine for p in attempt.problems if (engine := engine_for(p))}
        if not (lacking := [problem for problem in attempt.problems if problem not in engines]):
            return attempt, engines
        unsupported += lacking


class Tuner:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._chosen: LRUCache[Problem, Engine | None] = LRUCache(_REMEMBERED)
        self._winners: LRUCache[Hashable, str | None] = LRUCache(_REMEMBERED)  # names, by family

    def engine_for(self, problem: Problem, requester: Requester) -> Engine | None:
        """Return the chosen engine, or None if the library has none whose result is right."""
        if isinstance(problem, Gemm):  # cuBLAS offers no choice, and the self-test has checked it.
            return next(self._context.driver.engines(problem))
        family = _family(problem)
        with self._lock:
            if problem in self._chosen:
                return self._chosen[problem]
            is_known, name = family in self._winners, self._winners.get(family)
        if is_known and name is None:
            return None
        search = functools.partial(_Search, self._context, problem, requester)
        engine = (name is not None and search().named(name)) or search().winner()
        with self._lock:
            self._chosen[problem] = engine
            self._winners[family] = engine.name if engine else name
        return engine


def _family(problem: ConvolutionProblem | AttentionProblem) -> Hashable:
    if isinstance(problem, AttentionProblem):  # cuDNN compiles a kernel for just this problem.
        return problem
    conv = problem.geometry
    any_size = conv._replace(input=conv.input[1:2], output=())
    return problem._replace(geometry=any_size), conv.multiplications.bit_length()


class _Search:
    """One search. It holds the GPU for one engine at a time, so that others' steps get through."""

    def __init__(
        self, context: Context, problem: ConvolutionProblem | AttentionProblem, requester: Requester
    ) -> None:
        self._context = context
        self._problem = problem
        self._requester = requester
        self._suggestions = context.driver.engines(problem)
        self._binaries: Mapping[str, bytes] = {}

    @functools.cached_property
    def _trial(self) -> Trial:
        return Trial(self._problem)

    def named(self, name: str) -> Engine | None:
        """Return the suggestion of this name, if it is among the first, without a trial."""
        for _ in range(_CANDIDATES):
            for engine in self._next_engines(1):
                if engine.name == name:
                    return engine
        return None

    def winner(self) -> Engine | None:
        problem = self._problem  # Attention is not timed, since each of its engines is compiled.
        is_timed = (
            isinstance(problem, ConvolutionProblem)
            and problem.geometry.multiplications in _WORTH_TIMING
        )
        # Engines that are not timed are planned one by one, since the first is nearly always right.
        rounds = [_CANDIDATES] if is_timed else [1] * _CANDIDATES
        for count in rounds:
            if not (engines := self._next_engines(count)):
                break
            compiler = self._context.driver.compiler
            self._binaries = compiler.compile(self._trial.sources, self._requester)
            workspace_bytes = min(engine.workspace_bytes for engine in engines)
            with self._requester.reserve(self._trial.nbytes + workspace_bytes):
                if engine := next(filter(self._is_right, self._by_speed(engines)), None):
                    return engine
        return None

    def _next_engines(self, count: int) -> list[Engine]:
        engines: list[Engine] = []
        try:
            while len(engines) < count:
                self._requester.yield_point()
                with self._context.exclusive():
                    engine = next(self._suggestions, None)
                if engine is None:
                    break
                engines.append(engine)
        except DeviceFailed as refusal:
            self._report("no engine", refusal)
        return engines

    def _by_speed(self, engines: list[Engine]) -> list[Engine]:
        if len(engines) == 1:
            return engines
        seconds = {engine: self._seconds(engine) for engine in engines}
        ranked = []
        while seconds:
            best = next(iter(seconds))
            for engine in seconds:
                if seconds[engine] < _MARGIN * seconds[best]:
                    best = engine
            ranked.append(best)
            del seconds[best]
        return ranked

    def _seconds(self, engine: Engine) -> float:
        """Time an engine. One that fails, or whose workspace does not fit, takes for ever."""
        self._requester.yield_point()
        try:
            return self._trial.seconds(engine, self._context, self._binaries)
        except (DeviceFailed, MemoryError):
            self._context.require_usable()
            return math.inf

    def _is_right(self, engine: Engine) -> bool:
        """Check an engine. A MemoryError is no fault of its own, and goes to the caller."""
        self._requester.yield_point()
        try:
            mistake = self._trial.mistake(engine, self._context, self._binaries)
        except DeviceFailed as failure:
            self._report("an engine that fails", failure)
            return False
        if mistake:
            self._report("an engine whose result is wrong", mistake)
        return not mistake

    def _report(self, what: str, why: object) -> None:
        self._context.require_usable()
        logger.warning("cuDNN has %s for %s: %s", what, self._problem, why)
