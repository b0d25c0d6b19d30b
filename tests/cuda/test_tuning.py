"""The choice among cuDNN's engines, by a clock that the engines themselves advance."""

import contextlib
import functools

import numpy as np
import pytest

from outboard_kernels.cuda import tuning
from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.plan import ConvolutionProblem
from outboard_kernels.program import Convolution
from support.host_gpu import HostDriver


@pytest.mark.parametrize(
    ("side", "costs", "chosen"),
    [
        (64, {1: 10, 2: 9.5, 3: 12}, 1),  # a near tie goes to the first suggestion
        (64, {1: 10, 2: 7, 3: 5}, 3),
        (64, {1: 10, 2**60: 1, 3: 8}, 3),  # no room for that workspace
        (4, {1: 10, 2: 1}, 1),  # too small to try
    ],
)
def test_the_clearly_fastest_engine_that_fits_is_chosen(monkeypatch, side, costs, chosen):
    spent, driver = [], HostDriver()
    monkeypatch.setattr(tuning.time, "perf_counter", lambda: sum(spent))
    driver.engines = lambda problem: (
        Engine(workspace, functools.partial(driver._enqueue, lambda *_, c=cost: spent.append(c)))
        for workspace, cost in costs.items()
    )
    x = (1, 64, side, side)
    conv = Convolution(x, (64, 64, 1, 1), x, (1, 1), (0, 0), (1, 1))
    problem = ConvolutionProblem("conv", conv, np.dtype(np.float32), False, False)
    assert tuning.choose_engine(driver, contextlib.nullcontext, problem).workspace_bytes == chosen
