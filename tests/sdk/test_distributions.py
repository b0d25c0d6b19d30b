"""Every sampler's moments, and its whole distribution against SciPy's."""

import numpy as np
import pytest
from scipy import stats

import outboard as ob
from support import philox

COUNT = 100_000
SIGNIFICANCE = 1e-3


@pytest.fixture(autouse=True)
def needs_a_real_device(device):
    if device == "emulated":
        pytest.skip("too slow on the stand-in for a GPU")


def sample(ws, sampler, *arguments, seed=23, **options):
    return ws.function(lambda *given: sampler(*given, seed=seed, **options))(*arguments)


def assert_moments(groups, distribution, mean_within, std_within):
    assert groups.dtype == np.float32
    wide = groups.astype(np.float64)
    np.testing.assert_allclose(wide.mean(-1), distribution.mean(), 0, mean_within)
    np.testing.assert_allclose(wide.std(-1, ddof=1), distribution.std(), 0, std_within)


def assert_follows(x, distribution):
    assert stats.kstest(x.astype(np.float64), distribution.cdf).pvalue > SIGNIFICANCE


def assert_counts_follow(x, distribution):
    """Chi-square, over bins that reach far into both tails."""
    quantiles = [1e-4, 1e-3, *np.linspace(0.01, 0.99, 50), 1 - 1e-3, 1 - 1e-4]
    edges = np.unique(distribution.ppf(quantiles))
    edges = edges[distribution.sf(edges) > 0]
    observed = np.bincount(np.searchsorted(edges, x), minlength=len(edges) + 1)
    expected = np.diff([0, *distribution.cdf(edges), 1]) * len(x)
    assert stats.chisquare(observed, expected).pvalue > SIGNIFICANCE


def in_groups(values, size):
    return np.repeat(values, size).astype(np.float32)


def test_uniform_moments(ws):
    x = sample(ws, ob.random.uniform, shape=(128, 64))
    assert x.shape == (128, 64)
    assert x.min() > 0
    assert x.max() <= 1
    assert_moments(x.ravel(), stats.uniform(), 0.01, 0.1)


def test_normal_moments(ws):
    x = sample(ws, ob.random.normal, np.array(123_451), 1.0, 2.0)
    assert x.shape == (123_451,)
    assert_moments(x, stats.norm(1, 2), 0.01, 0.1)


def test_gamma_moments(ws):
    k, scale = 0.5 + 0.6 * np.arange(5), 0.5 + 0.3 * np.arange(5)
    x = sample(ws, ob.random.gamma, in_groups(k, 2_000_000), in_groups(scale, 2_000_000), seed=10)
    assert_moments(x.reshape(5, 2_000_000), stats.gamma(k, scale=scale), 0.01, 0.01)


def test_poisson_moments(ws):
    lam = np.arange(1, 6)
    x = sample(ws, ob.random.poisson, in_groups(lam, 200_000), seed=10)
    assert_moments(x.reshape(5, 200_000), stats.poisson(lam), 0.01, 0.1)


def test_beta_moments(ws):
    a, b = 0.1 + 0.3 * np.arange(5), 0.1 + 0.6 * np.arange(5)
    x = sample(ws, ob.random.beta, in_groups(a, 200_000), in_groups(b, 200_000), seed=10)
    assert_moments(x.reshape(5, 200_000), stats.beta(a, b), 0.01, 0.01)


def test_a_long_permutation(ws):
    x = sample(ws, ob.random.permutation, np.array(123_451))
    assert x.dtype == np.int32
    assert np.sum(x > np.arange(123_451)) > 5000
    np.testing.assert_array_equal(np.sort(x), np.arange(123_451))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_uniform_and_normal(ws, dtype):
    x = sample(ws, ob.random.uniform, COUNT, -1.0, 3.0, dtype=dtype)
    assert_follows(x, stats.uniform(-1, 4))
    assert_follows(sample(ws, ob.random.normal, COUNT, -1.0, 3.0, dtype=dtype), stats.norm(-1, 3))


@pytest.mark.parametrize("dtype", [np.float16, ob.bfloat16])
def test_a_16_bit_uniform_reaches_1_and_never_0(ws, dtype):
    x = sample(ws, ob.random.uniform, COUNT, dtype=dtype)
    assert x.dtype == dtype
    assert x.min() > 0
    assert x.max() == 1


@pytest.mark.parametrize(
    ("k", "dtype"),
    [(0.01, "f8"), (0.3, "f4"), (1.0, "f4"), (2.5, "f4"), (1e4, "f4"), (1e4, "f8"), (1e8, "f4")],
)
def test_gamma(ws, k, dtype):
    assert_follows(sample(ws, ob.random.gamma, k, 3.0, COUNT, dtype=dtype), stats.gamma(k, scale=3))


@pytest.mark.parametrize(("a", "b"), [(0.5, 0.5), (0.1, 3.0), (1.0, 1.0), (2.0, 5.0), (1e4, 2e4)])
def test_beta(ws, a, b):
    assert_follows(sample(ws, ob.random.beta, a, b, COUNT), stats.beta(a, b))


@pytest.mark.parametrize(("a", "b"), [(1e-4, 1e-4), (1e-4, 3e-4), (3e-38, 3e-38)])
def test_a_beta_of_tiny_parameters_has_its_mass_at_the_ends(ws, a, b):
    x = sample(ws, ob.random.beta, a, b, COUNT)
    assert np.all((x >= 0) & (x <= 1))
    assert np.mean((x < 1e-3) | (x > 1 - 1e-3)) > 0.995
    assert stats.binomtest(np.sum(x > 0.5), COUNT, a / (a + b)).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("lam", [0.01, 1.0, 9.99, 10.0, 37.5, 1e3, 1e6])
def test_poisson(ws, lam):
    x = sample(ws, ob.random.poisson, lam, COUNT)
    assert np.all(x == np.floor(x))
    assert x.min() >= 0
    assert_counts_follow(x, stats.poisson(lam))


def test_a_poisson_of_rate_0_is_0(ws):
    assert not sample(ws, ob.random.poisson, 0.0, COUNT).any()


def test_integers_bernoulli_and_dropout(ws):
    assert_counts_follow(sample(ws, ob.random.integers, -3, 14, COUNT), stats.randint(-3, 14))
    assert_counts_follow(sample(ws, ob.random.bernoulli, 0.3, COUNT), stats.bernoulli(0.3))
    dropped = sample(ws, ob.random.dropout, np.ones(COUNT), 0.2) == 0
    assert_counts_follow(dropped, stats.bernoulli(0.2))


def test_every_order_is_as_likely(ws):
    orders = ws.function(lambda: ob.stack([ob.random.permutation(4, seed=s) for s in range(40)]))
    _, counts = np.unique(np.concatenate([orders() for _ in range(60)]), axis=0, return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > SIGNIFICANCE


def test_bernoulli_is_a_uniform_draw_at_most_the_probability(ws):
    drawn = philox.uniform(999, digits=53)
    below, above = np.nextafter(drawn, 0), np.nextafter(drawn, 1)
    for probability in (drawn, below, above, drawn.astype(np.float16), 0 * drawn, 0 * drawn + 1):
        outcomes = ws.function(lambda p: ob.random.bernoulli(p, seed=philox.SEED))(probability)
        np.testing.assert_array_equal(outcomes, drawn <= probability)
