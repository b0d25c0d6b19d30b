"""The distributions themselves are tested in tests/sdk/test_distributions.py."""

from functools import partial

import numpy as np

import outboard as ob
from support import philox
from support.philox import FIRST_DRAW, SEED
from support.table import F32, FLOATS, I32, I64, Given, Refusal, Sample, T, node, operator

Once = partial(Sample, dtypes=[F32], gradient=False)
Bad = partial(Refusal, ob.InvalidArgumentError)
POSITIVE = T(2, 3, low=0.5)


def with_one_draw(name, outputs=1):
    """Make a sampler draw the same numbers on every call, as finite differences need."""
    return lambda *inputs: node(f"outboard.{name}", outputs)(FIRST_DRAW, *inputs)


def draw_after_seeding():
    node("outboard.Seed", 0, value=-1)()
    return node("outboard.Draw")()


operator("outboard.Draw", Once(node("outboard.Draw", seed=SEED), lambda: FIRST_DRAW))
operator("outboard.Seed", Once(draw_after_seeding, lambda: np.array([2**64 - 1, 1, 0, 0], "u8")))
operator(
    "outboard.Uniform",
    Sample(
        with_one_draw("Uniform"),
        lambda low, high: low + (high - low) * philox.uniform(2, 3, digits=53),
        *(T(3, high=0), POSITIVE),
    ),
    Bad("high - low must be 0 or more", lambda: ob.random.uniform(3, 1, 0)),
    Bad("high must be finite", lambda: ob.random.uniform(3, 0, np.inf)),
    Bad("a draw must be uint64", node("outboard.Uniform"), FIRST_DRAW[:2], T(), T()),
    Refusal(ob.ShapeError, "cannot broadcast", lambda x: ob.random.uniform(3, x), T(2, 3)),
    Refusal(ob.ShapeError, "negative", lambda: ob.random.uniform((2, -1))),
    Refusal(ob.DtypeError, "must be a float", lambda: ob.random.uniform(3, dtype=I32)),
)
operator(
    "outboard.Normal",
    Once(with_one_draw("Normal"), lambda m, std: m + std * philox.normal(2, 3), T(3), POSITIVE),
    Bad("std must be 0 or more, not -1", lambda: ob.random.normal(3, 0, -1)),
    Bad("the mean must be finite", lambda mean: ob.random.normal(3, mean), Given(np.nan)),
)
operator(
    "outboard.Gamma",
    Sample(lambda scale: with_one_draw("Gamma")(1e30, scale) / 1e30, lambda scale: scale, POSITIVE),
    Once(ob.random.gamma, np.zeros_like, Given([0, 0])),
    *(Bad("k must be", ob.random.gamma, Given([1, bad])) for bad in (-1, np.nan, np.inf)),
    Bad("the scale must be 0 or more", lambda: ob.random.gamma(1, -2)),
)
operator(
    "outboard.Beta",
    Once(ob.random.beta, lambda a, b: a / (a + b), Given([1e30, 3e30, 1e-30]), Given(1e30)),
    *(Bad("b must be", ob.random.beta, Given(1), Given(bad)) for bad in (0, -1, np.nan, np.inf)),
)
operator(
    "outboard.Poisson",
    Once(ob.random.poisson, lambda lam: lam, Given([0, 1e30])),
    *(Bad("lam must be", ob.random.poisson, Given([1, bad])) for bad in (-1, np.nan, np.inf)),
)
operator(
    "outboard.Bernoulli",
    Once(
        partial(ob.random.bernoulli, seed=SEED),
        lambda p: philox.uniform(20, digits=53) <= p,
        T(20, low=0, high=1),
    ),
    *(Bad(r"in \[0, 1\]", ob.random.bernoulli, Given(bad)) for bad in (-1, 2, np.nan)),
)
operator(
    "outboard.Integers",
    Once(
        lambda high: ob.random.integers(-3, high, (4, 2), seed=SEED),
        lambda high: (philox.words(4, 2) % (high + 3).astype("u8")).astype(I64) - 3,
        np.array([-2, 2**40]),
    ),
    Once(
        lambda: ob.random.integers(256, shape=9, dtype=np.uint8, seed=SEED),
        lambda: philox.words(9).astype(np.uint8),
    ),
    Once(
        lambda: ob.random.integers(-(2**63), 2**63, 9, seed=SEED),
        lambda: (philox.words(9) ^ np.uint64(2**63)).astype(I64),
    ),
    Once(
        lambda: ob.random.integers(0, 5, 9, dtype=np.uint64, seed=SEED), lambda: philox.words(9) % 5
    ),
    Bad("no integer", lambda: ob.random.integers(3, 3)),
    Bad("int8 cannot hold 128", lambda: ob.random.integers(129, dtype=np.int8)),
    Refusal(ob.DtypeError, "integer bounds", lambda: ob.random.integers(0, 2.5)),
)
ORDER = np.argsort(philox.words(4)).astype(I32)
operator(
    "outboard.Permutation",
    Once(partial(ob.random.permutation, seed=SEED), lambda _: ORDER, np.array(4)),
    Bad("too long for int16", lambda: ob.random.permutation(2**15 + 1, np.int16)),
    Bad("too long for float32", lambda: ob.random.permutation(2**24 + 2, F32)),
    Refusal(ob.ShapeError, "negative", lambda: ob.random.permutation(-1)),
)
operator(
    "outboard.Shuffle",
    Sample(with_one_draw("Shuffle", 2), lambda x: (x[ORDER], ORDER), T(4, 3, 5)),
    Refusal(ob.ShapeError, "no axis", ob.random.shuffle, T()),
)
operator(
    "outboard.Dropout",
    Sample(
        lambda x: with_one_draw("Dropout")(x, 0.25),
        lambda x: philox.dropout(x, 0.25)[0],
        T(4, 5),
        dtypes=FLOATS,
    ),
    Once(lambda x: ob.random.dropout(x, 1.0), np.zeros_like, T(5)),
    Bad(r"in \[0, 1\], not -0.5", lambda x: ob.random.dropout(x, -0.5), T(3)),
    Refusal(ob.ShapeError, "cannot broadcast", ob.random.dropout, T(3), T(2, 3)),
)
