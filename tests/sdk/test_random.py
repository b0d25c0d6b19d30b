"""Streams, shapes and gradients of `ob.random`."""

import itertools
import re

import numpy as np
import pytest

import outboard as ob
from support import philox, servers
from support.engine import Engine
from support.table import node

SAMPLERS = {
    "uniform": lambda shape, seed: ob.random.uniform(shape, seed=seed),
    "normal": lambda shape, seed: ob.random.normal(shape, 1, 2, seed=seed),
    "gamma": lambda shape, seed: ob.random.gamma(ob.full(shape, 0.5), 1.2, seed=seed),
    "poisson": lambda shape, seed: ob.random.poisson(ob.full(shape, 2.0), seed=seed),
    "beta": lambda shape, seed: ob.random.beta(ob.full(shape, 0.5), 1.2, seed=seed),
    "permutation": lambda shape, seed: ob.random.permutation(shape[-1], np.float32, seed=seed),
    "shuffle": lambda shape, seed: ob.random.shuffle(ob.arange(shape[-1]), seed=seed)[0],
    "integers": lambda shape, seed: ob.random.integers(0, 9, shape, seed=seed),
    "bernoulli": lambda shape, seed: 1 * ob.random.bernoulli(0.5, shape, seed=seed),
    "dropout": lambda shape, seed: ob.random.dropout(ob.ones(shape), seed=seed),
}
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=list(SAMPLERS))


def assert_all_differ(samples):
    for x, y in itertools.combinations(samples, 2):
        assert np.abs(x - y).max() > 0.3


@every_sampler
def test_a_seed_gives_new_numbers_on_each_run_and_a_new_function_replays_them(ws, sampler):
    def two_runs():
        function = ws.function(lambda: (sampler((123,), 0), sampler((123,), 1)))
        return [*function(), *function()]

    samples = two_runs()
    assert_all_differ(samples)
    np.testing.assert_array_equal(two_runs(), samples)


@every_sampler
def test_empty_shapes(ws, sampler):
    x, y = ws.function(lambda: (sampler((0,), 23), sampler((10, 0), 23)))()
    assert x.shape == (0,)
    assert y.shape in [(10, 0), (0,)]


@every_sampler
def test_a_sampler_is_one_program_that_a_new_draw_does_not_change(sampler):
    engine = Engine()
    assert_all_differ([engine.run(lambda: sampler((99,), None))[0] for _ in range(2)])
    assert len(engine.programs) == 1


def test_onnx_dropout_draws_nothing_outside_training():
    engine = Engine()
    engine.run(lambda x: node("Dropout")(x, 0.5, False), np.ones(9))
    assert engine.primitives == ["feed"]
    assert len(engine.programs) == 1


def test_unseeded_operators_differ_from_each_other_and_between_calls(ws):
    function = ws.function(lambda: (ob.random.uniform(99), ob.random.uniform(99)))
    assert_all_differ([*function(), *function()])


def test_seeding_the_workspace_makes_them_repeatable(ws):
    @ws.function
    def seed(value):
        node("outboard.Seed", 0, value=value)()

    function = ws.function(lambda: (ob.random.uniform(99), ob.random.uniform(99)))
    runs = []
    for value in (0, 1, 0):
        seed(value)
        runs.append([*function(), *function()])
    np.testing.assert_array_equal(runs[0], runs[2])
    assert_all_differ([*runs[0], *runs[1], ws.function(lambda: ob.random.uniform(99, seed=0))()])


def test_a_retrace_does_not_restart_a_stream(ws):
    steady, resized = (ws.function(lambda n: ob.random.uniform(n, seed=3)) for _ in range(2))
    for length in (9, 5, 7, 9):
        np.testing.assert_array_equal(resized(length), steady(9)[:length])


def test_a_failed_run_does_not_advance_a_stream(ws):
    function = ws.function(lambda high: ob.random.uniform(9, 0, high, seed=philox.SEED))
    with pytest.raises(ob.InvalidArgumentError):
        function(-1.0)
    np.testing.assert_array_equal(function(1.0), philox.uniform(9))


def test_every_device_has_the_bits_of_numpys_philox(ws):
    uniform, order = ws.function(
        lambda: (
            ob.random.uniform(5001, seed=philox.SEED),
            ob.random.permutation(5001, seed=philox.SEED),
        )
    )()
    np.testing.assert_array_equal(uniform, philox.uniform(5001))
    np.testing.assert_array_equal(order, np.argsort(philox.words(5001)))


def test_shapes_come_from_tensors_or_from_parameters(ws):
    @ws.function
    def draw(shape, mean):
        return (
            ob.random.uniform(shape),
            ob.random.uniform((shape[1], 4)),
            ob.random.normal(mean=mean, std=[[1.0], [2.0]]),
            ob.random.uniform(),
        )

    for extents in [(2, 3), (5, 1)]:
        results = draw(np.array(extents), np.zeros(3))
        assert [x.shape for x in results] == [extents, (extents[1], 4), (2, 3), ()]
        assert [x.dtype for x in results] == ["f4", "f4", "f8", "f4"]


@pytest.mark.parametrize("shape", [(10,), (6, 3), (1, 1), (4, 3, 5), (0, 2)])
def test_shuffle_and_its_gradient(ws, shape):
    @ws.function
    def shuffle(x):
        shuffled, indices = ob.random.shuffle(x, seed=10)
        return shuffled, indices, ob.grad(shuffled, x, seed=x)

    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    shuffled, indices, gradient = shuffle(x)
    assert indices.dtype == np.int32
    assert sorted(indices) == list(range(len(x)))
    np.testing.assert_array_equal(shuffled, x[indices])
    np.testing.assert_array_equal(gradient[indices], x)


def test_a_gradient_through_dropout_uses_the_forward_mask(ws):
    @ws.function
    def step(x):
        y = ob.random.dropout(x, 0.5)
        return y, ob.grad(y.sum(), x)

    for _ in range(2):
        y, gradient = step(np.ones(99, np.float32))
        assert set(y) == {0, 2}
        np.testing.assert_array_equal(gradient, y)


def test_gradients_flow_to_locations_and_scales_only(ws):
    @ws.function
    def draw(a, b):
        samples = [
            ob.random.normal(None, a, b),
            ob.random.gamma(a, b),
            ob.random.beta(a, b) + ob.random.poisson(a),
        ]
        return [(x, *ob.grad(x.sum(), [a, b])) for x in samples]

    normal, gamma, others = draw(np.full(9, 3.0), np.full(9, 2.0))
    np.testing.assert_allclose(normal[1:], [np.ones(9), (normal[0] - 3) / 2], atol=1e-12)
    np.testing.assert_allclose(gamma[1:], [np.zeros(9), gamma[0] / 2])
    assert not np.any(others[1:])


def test_the_monte_carlo_example_agrees_with_the_closed_form(server, client, device):
    if device == "emulated":
        pytest.skip("too slow on the stand-in for a GPU")
    before = client.workspaces()
    script = (servers.ROOT / "examples/monte_carlo.py").read_text()
    printed = servers.run_python(script, env=server.environment)
    rows = np.array(re.findall(r"([\d.-]+) \+- ([\d.]+) +exact +([\d.-]+)", printed), float)
    estimate, error, exact = rows.T
    np.testing.assert_allclose(exact, [8.0214, 0.5422, 39.6705, 46.2015, -6.2771], atol=1e-4)
    assert np.all(np.abs(estimate - exact) < 4 * error)
    assert np.all(error < 0.003 * np.abs(exact))
    assert client.workspaces() == before


def test_forks_draw_alike_only_if_their_source_was_seeded(client, ws):
    def draws_of_a_family(label):
        family = [ws, ws.fork(f"{ws.name}-{label}-1"), ws.fork(f"{ws.name}-{label}-2")]
        draws = [each.function(lambda: ob.random.uniform(4))().tobytes() for each in family]
        for fork in family[1:]:
            client.delete_workspace(fork.name)
        return draws

    ws.function(lambda: ob.random.uniform(4))()
    assert len(set(draws_of_a_family("unseeded"))) == 3
    ws.seed(7)
    seeded = draws_of_a_family("seeded")
    assert len(set(seeded)) == 1
    ws.seed(7)
    assert draws_of_a_family("again") == seeded
