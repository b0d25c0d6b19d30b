"""Chooses among cuDNN's engines for a convolution, by trying the first few that it suggests."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.driver import Driver, Engine
from outboard_kernels.cuda.plan import ConvolutionProblem

_CANDIDATES = 8
_LAUNCHES = 4  # in one graph, since a launch from Python may take longer than the kernel
# With fewer multiplications no engine is slow; with more, trials would keep others waiting.
_WORTH_TRYING = range(10**7, 10**11)
# A later suggestion must be clearly faster, so that the choice rarely differs after a restart.
_MARGIN = 0.9

Exclusive = Callable[[], contextlib.AbstractContextManager[None]]


def choose_engine(
    driver: Driver, exclusive: Exclusive, problem: ConvolutionProblem
) -> Engine | None:
    """The GPU is held for one trial at a time."""
    is_worth_it = problem.geometry.multiplications in _WORTH_TRYING
    with exclusive():
        engines = list(itertools.islice(driver.engines(problem), _CANDIDATES if is_worth_it else 1))
    if len(engines) < 2:
        return next(iter(engines), None)
    best, best_seconds = engines[0], math.inf
    for engine in engines:
        with contextlib.suppress(MemoryError, DeviceFailed), exclusive():  # then it is no choice
            if (seconds := _trial(driver, problem, engine)) < _MARGIN * best_seconds:
                best, best_seconds = engine, seconds
    with exclusive():
        driver.trim()
    return best


def _trial(driver: Driver, problem: ConvolutionProblem, engine: Engine) -> float:
    sizes = (math.prod(shape) * problem.dtype.itemsize for shape in problem.shapes)
    tensors = list(map(driver.allocate, sizes))
    workspace = driver.allocate(engine.workspace_bytes)

    def enqueue(times: int) -> None:
        for _ in range(times):
            engine.launch([tensor.ptr for tensor in tensors], workspace.ptr)

    enqueue(1)  # which lets the library set itself up
    graph = driver.capture(lambda: enqueue(_LAUNCHES))
    graph()
    driver.synchronize()
    start = time.perf_counter()
    graph()
    driver.synchronize()
    return time.perf_counter() - start
