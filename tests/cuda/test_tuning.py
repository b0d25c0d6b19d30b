"""The choice among cuDNN's engines, by a clock that the engines themselves advance."""

import functools
import math

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.backend import DeviceFailed, Requester
from outboard_kernels.cuda import planner, trial
from outboard_kernels.cuda.backend import CudaBackend
from outboard_kernels.cuda.context import Context
from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.plan import ConvolutionProblem
from outboard_kernels.cuda.tuning import Tuner
from outboard_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32
from outboard_kernels.program import Convolution
from support import engine, host_gpu
from support.table import node

PRIMITIVES = ["conv", "conv_input_gradient", "conv_weight_gradient"]


def pointwise(side):
    x = (1, 64, side, side)
    conv = Convolution(x, (64, 64, 1, 1), x, (1, 1), (0, 0), (1, 1))
    return ConvolutionProblem("conv", conv, FLOAT32, False, False)


def chosen(driver, problem, *launches):
    """The number of the winner, among engines that run these functions on the host."""
    engines = [
        Engine(getattr(f, "workspace", 1024), functools.partial(driver._enqueue, f, problem))
        for f in launches
    ]
    driver.engines = lambda problem: iter(engines)
    winner = Tuner(Context(driver, lambda error: None)).engine_for(problem, Requester())
    return winner and engines.index(winner)


def altered(change):
    """An engine that is right, but for what `change` does to its operands and its result."""

    def launch(problem, addresses, workspace):
        tensors = zip(addresses, problem.shapes, strict=True)
        change(
            *(host_gpu.at(address, problem.dtype, math.prod(shape)) for address, shape in tensors),
            lambda: host_gpu.convolve(problem, addresses, workspace),
        )

    return launch


@pytest.mark.parametrize(
    ("side", "costs", "winner"),
    [
        (64, [10, 9.5, 12], 0),  # a near tie goes to the first suggestion
        (64, [10, 7, 5], 2),
        (64, [10, "no room", 8], 2),
        (64, [10, "wrong", 8], 2),
        (4, [10, 1], 0),  # too small to time
        (4, ["wrong", "wrong", 10], 2),
        (4, ["wrong"], None),
    ],
)
def test_the_clearly_fastest_engine_that_fits_and_is_right_wins(
    emulated, monkeypatch, side, costs, winner
):
    spent = []
    monkeypatch.setattr(trial.time, "perf_counter", lambda: sum(spent))

    def costing(cost):
        def launch(*arguments):
            if cost != "wrong":
                spent.append(cost)
                host_gpu.convolve(*arguments)

        launch.workspace = 2**60 if cost == "no room" else 1024
        return launch

    assert chosen(emulated, pointwise(side), *map(costing, costs)) == winner


@pytest.mark.parametrize("primitive", PRIMITIVES)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_right_engine_is_accepted_in_any_geometry(emulated, primitive, dtype, channels_last):
    conv = Convolution(
        (2, 6, 4, 9, 8), (4, 3, 2, 3, 2), (2, 4, 3, 4, 6), (1, 2, 2), (0, 1, 2), (1, 2, 1)
    )
    problem = ConvolutionProblem(primitive, conv, dtype, False, channels_last)
    assert chosen(emulated, problem, host_gpu.convolve) == 0


def rounds_to_tf32(a, b, result, convolve):
    exact = a.copy()
    a[:] = a.astype(FLOAT16)
    convolve()
    a[:] = exact


def adds_to_its_result(a, b, result, convolve):
    before = result.copy()
    convolve()
    result += before


def misses_the_last_element(a, b, result, convolve):
    last = result[-1]
    convolve()
    result[-1] = last


def fails(a, b, result, convolve):
    raise DeviceFailed("CUDNN_STATUS_EXECUTION_FAILED")


@pytest.mark.parametrize("primitive", PRIMITIVES)
@pytest.mark.parametrize(
    "fault", [rounds_to_tf32, adds_to_its_result, misses_the_last_element, fails]
)
def test_a_faulty_engine_is_passed_over_with_a_warning(emulated, caplog, primitive, fault):
    problem = pointwise(6)._replace(primitive=primitive)
    assert chosen(emulated, problem, altered(fault), host_gpu.convolve) == 1
    assert "cuDNN has an engine" in caplog.text


def test_other_lengths_take_the_winner_by_its_name_without_a_trial(emulated):
    offered, launched = ["wrong", "right"], []

    def engines(problem):
        for name in offered:

            def launch(*arguments, name=name):
                launched.append(name)
                if name != "wrong":
                    host_gpu.convolve(problem, *arguments)

            yield Engine(1024, launch, name)

    emulated.engines = engines
    tuner = Tuner(Context(emulated, lambda error: None))
    names = [tuner.engine_for(pointwise(side), Requester()).name for side in (12, 13, 14)]
    assert (names, launched) == (["right"] * 3, ["wrong", "right"])
    offered[1] = "new"
    assert tuner.engine_for(pointwise(15), Requester()).name == "new"
    assert launched[2:] == ["wrong", "new"]


def test_tf32_may_round_where_it_is_asked_for(emulated):
    assert chosen(emulated, pointwise(6)._replace(tf32=True), altered(rounds_to_tf32)) == 0


@pytest.mark.parametrize("stride", [2, 4, 8])
def test_an_engine_is_not_blamed_for_a_gradient_that_is_mostly_zeros(emulated, stride):
    def truncates(a, b, result, convolve):
        exact = a.copy(), b.copy()
        for operand in (a, b):
            operand.view(np.uint32)[:] &= 0xFFFFE000
        convolve()
        a[:], b[:] = exact

    for batch in range(1, 9):
        x, y = (batch, 16, 4 * stride, 4 * stride), (batch, 64, 4, 4)
        conv = Convolution(x, (64, 16, 1, 1), y, (stride, stride), (0, 0), (1, 1))
        problem = ConvolutionProblem("conv_input_gradient", conv, FLOAT32, True, True)
        assert chosen(emulated, problem, altered(truncates)) == 0


def test_a_card_without_bfloat16_convolutions_widens_them_for_cudnn(emulated):
    engines, launched = emulated.engines, []

    def as_on_turing(problem):
        if problem.dtype == BFLOAT16:
            raise DeviceFailed("no valid engine configs")
        launched.append(problem.dtype)
        yield from engines(problem)

    def step(x, w):
        y = ob.conv(x, w, padding=1)
        return y, *ob.grad((y * y).sum(), [x, w])

    emulated.engines, rng = as_on_turing, np.random.default_rng(0)
    x, w = (rng.integers(-2, 3, shape).astype(BFLOAT16) for shape in [(2, 3, 5, 4), (4, 3, 3, 3)])
    results = engine.Engine(CudaBackend(emulated)).run(step, x, w)
    for result, expected in zip(results, engine.Engine().run(step, x, w), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
    assert launched == [FLOAT32] * 3


def attention_problems(**options):
    def step(qkv):
        q, k, v = (x.reshape(1, 128, -1, 8).swapaxes(1, 2) for x in ob.split(qkv, [32, 48], 2))
        y = node("Attention", **options)(q, k, v)
        return y, ob.grad((y * y).sum(), qkv)

    runner = engine.Engine()
    runner.run(step, np.zeros((1, 128, 64), BFLOAT16))
    return planner.plan(runner.programs[-1]).problems


@pytest.mark.parametrize("options", [{}, {"is_causal": 1, "left_window_size": 9}])
def test_an_attention_engine_with_a_mistake_in_any_result_is_passed_over(emulated, options):
    def misreading(**scoring):
        return lambda problem, *arguments: host_gpu.attend(
            problem._replace(scoring=problem.scoring._replace(**scoring)), *arguments
        )

    def leaving_out(index):
        def launch(problem, addresses, workspace):
            spare = emulated.allocate(problem.specs[index].nbytes)
            addresses = [*addresses[:index], spare.ptr, *addresses[index:][1:]]
            host_gpu.attend(problem, addresses, workspace)

        return launch

    forward, backward = attention_problems(**options)
    assert forward.strides[0] == (128 * 64, 8, 64, 1)  # The queries are read where they lie.
    for problem in (forward, backward):
        wrong = [misreading(lowest=-8, highest=0), misreading(scale=1.0)]
        wrong += [leaving_out(-1 - index) for index in range(len(problem.results))]
        assert chosen(emulated, problem, *wrong, host_gpu.attend) == len(wrong)


def test_a_card_without_fused_attention_works_in_blocks(emulated):
    def step(x):
        return ob.grad(ob.attention(x, x, x, causal=True).sum(), x)

    engines, x = emulated.engines, np.random.default_rng(0).normal(size=(1, 2, 64, 8))
    emulated.engines = lambda problem: engines(problem) if problem.library == "cuBLAS" else iter(())
    (result,) = engine.Engine(CudaBackend(emulated)).run(step, x.astype(FLOAT16))
    np.testing.assert_allclose(result, engine.Engine().run(step, x)[0], atol=0.02, rtol=0.01)
