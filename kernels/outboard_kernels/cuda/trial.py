"""Tries a cuDNN engine on random data, to measure its time and check samples of its result."""

import functools
import math
import time
from collections.abc import Mapping

import numpy as np

from outboard_kernels.agreement import disagreement, tolerance_for
from outboard_kernels.cuda import fixed
from outboard_kernels.cuda.context import Context
from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.plan import ConvolutionProblem, Launch, Pointer, Region, aligned
from outboard_kernels.cuda.views import View
from outboard_kernels.dtypes import FLOAT64, INT64
from outboard_kernels.program import Spec

_LAUNCHES = 4  # in one graph, since a launch from Python may take longer than the kernel
_SAMPLES = 128  # elements of the result that are checked
_LANES = 256  # the most threads that share one sample's terms
_NOISE_VARIANCE = 1 / 12  # This is also the typical size of a product of two such numbers.


class Trial:
    """The test of one problem. Its tensors lie in the shared arena, so each use refills them."""

    def __init__(self, problem: ConvolutionProblem) -> None:
        self._problem = problem
        self.nbytes = 0  # of the arena that it takes, before an engine's workspace
        conv, roles = problem.geometry, problem.roles
        tensors = [self._place(Spec(problem.dtype, shape)) for shape in conv[:3]]
        self._arguments = [tensors[role] for role in roles]
        size = self._arguments[-1].spec.size
        # Mistakes are likeliest at the edges, so the first and the last element are among them.
        self._picks = np.unique(
            [0, size - 1, *np.random.default_rng(0).integers(size, size=_SAMPLES)]
        )
        lanes = min(_LANES, _most_terms(problem))
        self._picks_view = self._place(Spec(INT64, self._picks.shape))
        self._rows = self._place(Spec(FLOAT64, (len(self._picks), lanes + 1)))
        self._fills = [fixed.noise(tensor, seed) for seed, tensor in enumerate(tensors)]
        self._sample = fixed.convolution_sample(
            self._rows, self._picks_view, tensors, roles[-1], problem
        )

    @property
    def sources(self) -> list[str]:
        """The source of each kernel that the trial needs."""
        return [self._fills[0].source, self._sample.source]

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
        driver, rows = context.driver, np.empty(self._rows.shape, FLOAT64)
        with context.exclusive():
            arena = self._fill(engine, context, binaries)
            self._launcher(engine, arena)()
            driver.write(arena + self._picks_view.pointer.offset, self._picks)
            _launch(self._sample, arena, context, binaries)
            driver.read(arena + self._rows.pointer.offset, rows)
            driver.synchronize()
        tolerance = tolerance_for(self._problem.dtype, self._problem.tf32)
        # The samples' own mean will not do: with strides, most of a gradient's may be zeros.
        typical = _NOISE_VARIANCE * math.sqrt(_most_terms(self._problem))
        return disagreement(rows[:, -1], rows[:, :-1].sum(axis=1), tolerance, typical)

    def _place(self, spec: Spec) -> View:
        start, self.nbytes = self.nbytes, self.nbytes + aligned(spec.nbytes)
        view = View.dense(Region("scratch", 0), spec)
        return view._replace(offset=start // spec.dtype.itemsize)

    def _fill(self, engine: Engine, context: Context, binaries: Mapping[str, bytes]) -> int:
        """Fill all three tensors, so that no earlier result stays; return the arena's address."""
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
