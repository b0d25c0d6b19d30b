"""Tries a cuDNN engine on random data, to measure its time and check samples of its results."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from outboard_kernels.agreement import disagreement, tolerance_for
from outboard_kernels.cuda import fixed
from outboard_kernels.cuda.context import Context
from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.plan import (
    AttentionProblem,
    ConvolutionProblem,
    Launch,
    Pointer,
    Region,
    aligned,
)
from outboard_kernels.cuda.views import View
from outboard_kernels.dtypes import FLOAT64, INT64
from outboard_kernels.program import Spec

_LAUNCHES = 4  # in one graph, since a launch from Python may take longer than the kernel
_SAMPLES = 128  # elements of the result that are checked
_LANES = 256  # the most threads that share one sample's terms
_NOISE_VARIANCE = 1 / 12  # This is also the typical size of a product of two such numbers.


class _Check(NamedTuple):
    """Samples of one result. A row gets the shares of a sample's sum, and last what was written."""

    picks: np.ndarray
    picks_view: View
    rows: View
    launch: Launch
    tolerance: float
    typical: float | None


class Trial:
    """The test of one problem. Its tensors lie in the shared arena, so each use refills them."""

    def __init__(self, problem: ConvolutionProblem | AttentionProblem) -> None:
        self.nbytes = 0  # of the arena that it takes, before an engine's workspace
        self._fills: list[Launch] = []
        self._checks: list[_Check] = []
        if isinstance(problem, ConvolutionProblem):
            self._arguments = self._prepare_convolution(problem)
        else:
            self._arguments = self._prepare_attention(problem)

    @property
    def sources(self) -> list[str]:
        """The source of each kernel that the trial needs."""
        return [launch.source for launch in [*self._fills, *(c.launch for c in self._checks)]]

    def seconds(self, engine: Engine, context: Context, binaries: Mapping[str, bytes]) -> float:
        driver = context.driver
        with context.exclusive():
            launch = self._launcher(engine, self._fill(engine, context, binaries))
            launch()  # The first launch lets the library set itself up.

            def launch_several() -> None:
                for _ in range(_LAUNCHES):
                    launch()

            graph = driver.capture(launch_several)
            graph()
            driver.synchronize()
            start = time.perf_counter()
            graph()
            driver.synchronize()
            return time.perf_counter() - start

    def mistake(self, engine: Engine, context: Context, binaries: Mapping[str, bytes]) -> str:
        """Describe how the engine's result differs from a plain kernel's, or return ""."""
        driver, tables = context.driver, [np.empty(c.rows.shape, FLOAT64) for c in self._checks]
        with context.exclusive():
            arena = self._fill(engine, context, binaries)
            self._launcher(engine, arena)()
            for check, rows in zip(self._checks, tables, strict=True):
                driver.write(arena + check.picks_view.pointer.offset, check.picks)
                _launch(check.launch, arena, context, binaries)
                driver.read(arena + check.rows.pointer.offset, rows)
            driver.synchronize()
        mistakes = (
            disagreement(rows[:, -1], rows[:, :-1].sum(axis=1), check.tolerance, check.typical)
            for check, rows in zip(self._checks, tables, strict=True)
        )
        return next(filter(None, mistakes), "")

    def _prepare_convolution(self, problem: ConvolutionProblem) -> list[View]:
        roles, terms = problem.roles, _most_terms(problem)
        tensors = [self._noise(Spec(problem.dtype, shape)) for shape in problem.geometry[:3]]
        sample = functools.partial(
            fixed.convolution_sample, tensors=tensors, result=roles[-1], problem=problem
        )
        # The samples' own mean will not do: with strides, most of a gradient's may be zeros.
        typical = _NOISE_VARIANCE * math.sqrt(terms)
        tolerance = tolerance_for(problem.dtype, problem.tf32)
        self._check(tensors[roles[-1]], min(_LANES, terms), sample, tolerance, typical)
        return [tensors[role] for role in roles]

    def _prepare_attention(self, problem: AttentionProblem) -> list[View]:
        tensors = {}
        for name, spec, strides in zip(problem.names, problem.specs, problem.strides, strict=True):
            span = 1 + sum((n - 1) * step for n, step in zip(spec.shape, strides, strict=True))
            tensors[name] = self._noise(Spec(spec.dtype, (span,)))._replace(
                shape=spec.shape, strides=strides
            )
        for name in problem.results:
            sample = functools.partial(
                fixed.attention_sample, tensors=tensors, result=name, scoring=problem.scoring
            )
            self._check(tensors[name], _LANES, sample, tolerance_for(tensors["q"].dtype))
        return list(tensors.values())

    def _check(
        self,
        result: View,
        lanes: int,
        sample: Callable[[View, View], Launch],
        tolerance: float,
        typical: float | None = None,
    ) -> None:
        # Mistakes are likeliest at the edges, so the picks have the first and the last element.
        size = result.spec.size
        picks = np.unique([0, size - 1, *np.random.default_rng(0).integers(size, size=_SAMPLES)])
        picks_view = self._place(Spec(INT64, picks.shape))
        rows = self._place(Spec(FLOAT64, (len(picks), lanes + 1)))
        launch = sample(rows, picks_view)
        self._checks.append(_Check(picks, picks_view, rows, launch, tolerance, typical))

    def _noise(self, spec: Spec) -> View:
        view = self._place(spec)
        self._fills.append(fixed.noise(view, seed=len(self._fills)))
        return view

    def _place(self, spec: Spec) -> View:
        start, self.nbytes = self.nbytes, self.nbytes + aligned(spec.nbytes)
        view = View.dense(Region("scratch", 0), spec)
        return view._replace(offset=start // spec.dtype.itemsize)

    def _fill(self, engine: Engine, context: Context, binaries: Mapping[str, bytes]) -> int:
        """Fill all the tensors, so that no earlier result stays; return the arena's address."""
        context.modules.load(binaries.values())
        arena = context.arena(self.nbytes + engine.workspace_bytes)
        for fill in self._fills:
            _launch(fill, arena, context, binaries)
        return arena

    def _launcher(self, engine: Engine, arena: int) -> functools.partial[None]:
        addresses = [arena + view.pointer.offset for view in self._arguments]
        return functools.partial(engine.launch, addresses, arena + self.nbytes)


def _most_terms(problem: ConvolutionProblem) -> int:
    """Return the most products that one element of the result is a sum of."""
    conv = problem.geometry
    if problem.primitive == "conv_weight_gradient":
        return conv.output[0] * math.prod(conv.output[2:])
    channels = conv.weight[1] if problem.primitive == "conv" else conv.weight[0] // conv.groups
    return channels * math.prod(conv.window)


def _launch(command: Launch, arena: int, context: Context, binaries: Mapping[str, bytes]) -> None:
    arguments = [arena + a.offset if isinstance(a, Pointer) else a for a in command.arguments]
    context.modules[binaries[command.source]](command.blocks, arguments)
