"""What a seeded operator draws on its first run, from NumPy's Philox."""

import math

import numpy as np

SEED = 7
FIRST_DRAW = np.array([SEED, 0, 0, 0], np.uint64)


def words(*shape):
    return np.random.Philox(key=SEED).random_raw(math.prod(shape)).reshape(shape)


def uniform(*shape, digits=24):
    return ((words(*shape) >> np.uint64(64 - digits)) + 1) / 2.0**digits


def normal(*shape):
    """As float32 has them: a word's high 40 bits give the radius, and the others the angle."""
    radius, turn = np.divmod(words(*shape), 2**24)
    return np.sqrt(-2 * np.log((radius + 1) / 2**40)) * np.cos(2 * np.pi * turn / 2**24)


def dropout(x, rate):
    kept = uniform(*x.shape) > rate
    return x * kept / (1 - rate), kept
