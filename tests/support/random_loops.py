"""Random programs of scans, loops and branches. Their whole numbers are exact in any order."""

import numpy as np

import outboard as ob
from support.engine import blob


class RandomLoops:
    """A function of an array of (trips, n, n), which also reads and assigns the blob `a`."""

    def __init__(self, seed):
        self.seed = seed
        rng = np.random.default_rng(seed)
        self.n, trips = int(rng.choice([1, 3, 4])), int(rng.choice([2, 3, 5]))
        dtype = np.float64 if seed % 2 else np.float32  # An odd seed takes gradients, which grow.
        self.x = rng.integers(-3, 4, (trips, self.n, self.n)).astype(dtype)
        self.a = rng.integers(-3, 4, (self.n, self.n)).astype(dtype)

    def __call__(self, x):
        self._rng, self._xs = np.random.default_rng(self.seed), x
        a = blob("a")
        results = self._scan([x[0], a], depth=0)
        if self.seed % 2:
            total = sum(result.sum() for result in results)
            results += ob.grad(total, [x, a])
        return results

    def _pick(self, values):
        return values[-1 - self._rng.integers(min(len(values), 5))]

    def _grown(self, pool, depth):
        pool = list(pool)
        for _ in range(4):
            pool += self._step(self._pick(pool), self._pick(pool), pool, depth)
        return pool

    def _step(self, a, b, pool, depth):
        match self._rng.integers(13 if depth < 2 else 9):
            case 0:
                return [(a + b) % 5]
            case 1:
                return [a.T]
            case 2:
                return [a[::-1] - b.max(0)]
            case 3:
                return [ob.sign(a) @ b % 3]
            case 4:
                return [ob.where(a > b, a, -b)]
            case 5:
                offset = b.sum().astype(np.int64) % self.n
                return [ob.dynamic_update_slice(a, b[:1], offset)]
            case 6:
                return [a + ob.floor(ob.random.uniform((self.n, self.n), seed=1) * 3)]
            case 7:
                blob("a", (blob("a") + a) % 7)
                return [b]
            case 8:
                return [a * np.arange(self.n, dtype=np.float32) % 4, blob("a")]
            case 9:
                return self._scan(pool, depth + 1)
            case 10:
                return self._while(a, b, pool, depth + 1)
        arms = [lambda: self._grown(pool, depth + 2)[-1], lambda: a]
        return [ob.cond(a.sum() > b.sum(), *arms)]

    def _scan(self, pool, depth):
        def body(carry, row):
            grown = self._grown([*pool, row, *carry], depth)
            return (self._pick(grown), self._pick(grown)), self._pick(grown)

        xs = [self._xs, self._xs.mT, self._xs[::-1] + 1][self._rng.integers(3)]
        carry = self._pick(pool), self._pick(pool)
        last, ys = ob.scan(body, carry, xs, reverse=bool(self._rng.integers(2)))
        return [*last, ys.sum(0) % 5, ys[1]]

    def _while(self, a, b, pool, depth):
        def body(trip, state):
            return trip + 1, self._grown([*pool, state], depth)[-1]

        limit = 2 if self._rng.integers(2) else b.sum() % 3
        return [ob.while_loop(lambda trip, _: trip < limit, body, (0, a))[1]]

    def results_on(self, engine, runs=1):
        engine.feed("a", self.a.copy())
        outputs = [output for _ in range(runs) for output in engine.run(self, self.x)]
        return [*outputs, engine.fetch("a")]


def assert_same(got, expected):
    """Only a gradient, which shares out ties and so is not whole, may differ in its last bits."""
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 1e-12 * np.abs(theirs).max(), strict=True)
