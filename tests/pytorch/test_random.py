"""Random numbers, against SciPy's distributions."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions
from torch.nn import init

from outboard import CheckError

DEVICE, COUNT = "outboard", 4000


def empty(dtype=torch.float32):
    return torch.empty(COUNT, dtype=dtype, device=DEVICE)


def full(value):
    return empty().fill_(value)


def on_device(*values):
    return torch.tensor(values, device=DEVICE)


CONTINUOUS = {
    "rand": (lambda **g: torch.rand(COUNT, device=DEVICE, **g), stats.uniform()),
    "randn": (lambda **g: torch.randn(COUNT, device=DEVICE, **g), stats.norm()),
    "uniform_": (lambda **g: empty(torch.float64).uniform_(-2, 3, **g), stats.uniform(-2, 5)),
    "normal_": (lambda **g: empty(torch.float16).normal_(1, 2, **g), stats.norm(1, 2)),
    "normal": (lambda **g: torch.normal(full(1), full(2), **g), stats.norm(1, 2)),
    "exponential_": (lambda **g: empty().exponential_(4, **g), stats.expon(scale=0.25)),
    "cauchy_": (lambda **g: empty().cauchy_(1, 2, **g), stats.cauchy(1, 2)),
    "log_normal_": (lambda **g: empty().log_normal_(0, 0.5, **g), stats.lognorm(0.5)),
    "gamma": (lambda **g: torch._standard_gamma(full(0.4), **g), stats.gamma(0.4)),
    "dirichlet": (
        lambda **g: torch._sample_dirichlet(on_device(2.0, 1, 4).expand(COUNT, 3), **g)[:, 0],
        stats.beta(2, 5),
    ),
    "trunc_normal_": (lambda **g: init.trunc_normal_(empty(), **g), stats.truncnorm(-2, 2)),
}
WEIGHTS = [0.5, 0.0, 1.5, 3.0]
CLASSES = stats.rv_discrete(values=(range(4), np.divide(WEIGHTS, 5)))
DISCRETE = {
    "randint": (
        lambda **g: torch.randint(-3, 4, [COUNT], device=DEVICE, **g),
        stats.randint(-3, 4),
    ),
    "random_": (lambda **g: empty(torch.uint8).random_(**g), stats.randint(0, 256)),
    "random_ of bools": (lambda **g: empty(torch.bool).random_(**g), stats.randint(0, 2)),
    "random_ of floats": (lambda **g: empty().random_(5, **g), stats.randint(0, 5)),
    "bernoulli": (lambda **g: torch.bernoulli(full(0.2), **g), stats.bernoulli(0.2)),
    "bernoulli_": (lambda **g: empty(torch.int32).bernoulli_(0.7, **g), stats.bernoulli(0.7)),
    "bernoulli_ by p": (
        lambda **g: empty().bernoulli_(full(0.7), **g),
        stats.bernoulli(0.7),
    ),
    "geometric_": (lambda **g: empty().geometric_(0.3, **g), stats.geom(0.3)),
    "poisson": (lambda **g: torch.poisson(full(14), **g), stats.poisson(14)),
    "binomial": (lambda **g: torch.binomial(full(8), full(0.3), **g), stats.binom(8, 0.3)),
    "with replacement": (lambda **g: on_device(*WEIGHTS).multinomial(COUNT, True, **g), CLASSES),
    "without replacement": (
        lambda **g: on_device(*WEIGHTS).expand(COUNT, 4).multinomial(2, **g)[:, 0],
        CLASSES,
    ),
}
SAMPLERS = {name: sampler for name, (sampler, _) in (CONTINUOUS | DISCRETE).items()}
SAMPLERS["randperm"] = lambda **g: torch.randperm(50, device=DEVICE, **g)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("sampler", "law"), CONTINUOUS.values(), ids=CONTINUOUS)
def test_continuous_numbers_follow_their_distribution(sampler, law):
    assert stats.kstest(sampler().cpu().double(), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize(("sampler", "law"), DISCRETE.values(), ids=DISCRETE)
def test_discrete_numbers_follow_their_distribution(sampler, law):
    drawn = sampler().cpu().long().numpy()
    assert law.pmf(drawn).all()
    # Spreading each number over its step of the distribution function makes them uniform.
    spread = law.cdf(drawn) - law.pmf(drawn) * np.random.default_rng(0).random(COUNT)
    assert stats.kstest(spread, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_a_seed_repeats_the_numbers(sampler):
    first, second = sampler().cpu(), sampler().cpu()
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(1)
    own, next_own = sampler(generator=generator).cpu(), sampler(generator=generator).cpu()
    assert torch.equal(sampler().cpu(), first)  # The generator has left the device's alone.
    assert torch.equal(sampler(generator=generator.manual_seed(1)).cpu(), own)
    assert not any(torch.equal(own, other) for other in (first, second, next_own))
    assert not torch.equal(first, second)


def test_a_permutation_has_each_number_once():
    assert sorted(torch.randperm(300, device=DEVICE).tolist()) == list(range(300))
    assert sorted(full(1)[:30].multinomial(30).tolist()) == list(range(30))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_never_reaches_the_end_of_a_range(dtype):
    assert torch.rand(50_000, dtype=dtype, device=DEVICE).max() < 1


@pytest.mark.parametrize("weights", [(1.0, -1.0), (0.0, 0.0), (1.0, np.nan), (1.0, np.inf)])
def test_multinomial_refuses_weights_that_are_no_distribution(weights):
    with pytest.raises(CheckError, match=r"multinomial at .*test_random\.py:\d+: .*probabilit"):
        on_device(*weights).multinomial(1).item()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.uniform_(2, 1),
        lambda x: x.normal_(0, -1),
        lambda x: x.exponential_(0),
        lambda x: x.random_(3, 3),
        lambda x: x.to(torch.int8).random_(0, 200),
        lambda x: x.multinomial(4),
    ],
)
def test_bad_parameters_are_refused_at_once(call):
    for device in ("cpu", DEVICE):
        with pytest.raises(RuntimeError):
            call(torch.ones(3, device=device))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda a: distributions.Gamma(a, 1.0), stats.gamma),
        (lambda a: distributions.Beta(a, 0.8), lambda a: stats.beta(a, 0.8)),
        (lambda a: distributions.Beta(30.0, a), lambda a: stats.beta(30, a)),
    ],
)
def test_a_sample_moves_with_its_parameter_as_its_quantile_does(ours, theirs):
    values = np.repeat([0.3, 1.0, 2.5, 40.0, 3000.0], 20)
    parameters = torch.tensor(values, device=DEVICE, requires_grad=True)
    samples = ours(parameters).rsample()
    samples.sum().backward()
    levels, step = theirs(values).cdf(samples.detach().cpu()), 1e-4 * values
    expected = (theirs(values + step).ppf(levels) - theirs(values - step).ppf(levels)) / (2 * step)
    np.testing.assert_allclose(parameters.grad.cpu(), expected, rtol=1e-3, atol=1e-9)
