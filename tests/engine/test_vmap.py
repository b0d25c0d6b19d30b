"""The programs that `vmap` makes: one lowering, and one product that reads shared weights once."""

from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import outboard as ob
from outboard_server.compiler.operators.outboard import vmap
from outboard_server.compiler.scope import Scope
from support.engine import Engine, blob
from support.onnx_models import normal
from support.random_loops import RandomLoops, assert_same
from support.table import node

SIZE, W = 5, normal(256, 512, seed=1) / 16
CODES = np.random.default_rng(0).integers(0, 256, (512, 8, 16), np.uint8)


def packed(x):
    product = node("microsoft.MatMulNBits", K=256, N=512, block_size=32)
    return product(x, blob("w"), np.ones((512, 8), np.float32))


def rounded(x):
    with ob.autocast(ob.bfloat16):
        return x @ blob("w")


def scanned(x):
    return ob.scan(lambda _, row: (None, packed(row)), None, x)[1]


@pytest.mark.parametrize(
    ("function", "shape", "w", "product"),
    [
        (lambda x: x @ blob("w"), (256,), W, "matmul"),
        (lambda x: blob("w") @ x, (512, 2), W, "matmul"),
        (lambda x: x @ blob("w").reshape(4, 64, 512), (4, 2, 64), W, "matmul"),
        (rounded, (2, 256), W, "matmul"),
        (packed, (1, 256), CODES, "packed_matmul"),
        (scanned, (2, 256), CODES, "packed_matmul"),
        (lambda x: ob.conv(x, blob("w")), (1, 128, 3, 3), W.reshape(256, 128, 2, 2), "conv"),
        (lambda x: ob.softmax(x @ blob("w"), -1) @ blob("w").T, (2, 256), W, "attention"),
    ],
)
def test_shared_weights_are_neither_copied_nor_read_twice(function, shape, w, product):
    engine, x = Engine(), normal(SIZE, *shape)
    engine.feed("w", w)
    want = [engine.run(function, row)[0] for row in x]
    graph = engine.traced(ob.vmap(function), x)
    for _ in range(2):  # The second run reads converted weights.
        assert_allclose(engine.run(graph, x)[0], want, 1e-2 if function is rounded else 1e-4, 1e-3)
    made = [i for program in engine.programs[-1].with_bodies() for i in program.instructions]
    assert [i.primitive for i in made].count(product) == 1
    assert {i.primitive for i in made if i.spec.size >= w.size} <= {"load", "reshape", "transpose"}


def test_one_lowering_serves_any_numbers_of_examples_and_rows(monkeypatch):
    lowerings, run = [], Scope.run
    monkeypatch.setattr(Scope, "run", lambda *a: lowerings.append(1) or run(*a))

    def function(x):
        h = ob.softmax(x @ x.T, -1) @ x @ np.ones((4, 4), np.float32)
        h = ob.cond(h.sum() > 0, lambda: h[h[:, 0].argmax()], lambda: h.max(0))
        return ob.scan(lambda h, row: (h + row, None), h, x)[0], ob.random.uniform(4)

    engine, alone = Engine(), Engine()
    graph = engine.traced(ob.vmap(function), normal(2, 3, 4))
    counts = []
    for size, rows in [(2, 3), (7, 11), (9, 13), (17, 5), (6, 19)]:
        x, before = normal(size, rows, 4), len(lowerings)
        y, _ = engine.run(graph, x)
        counts.append(len(lowerings) - before)
        assert_allclose(y[-1], alone.run(function, x[-1])[0], 1e-4, 1e-4)
    assert counts == [1, 1, 0, 0, 0]


def test_a_gradient_recomputes_for_all_examples():
    def sines(x):
        y = ob.vmap(ob.recompute(lambda row: ob.sin(ob.exp(row))))(x)
        return y, ob.grad(y.sum(), x)

    engine = Engine()
    engine.run(sines, normal(3, 4))
    assert engine.primitives.count("exp") == 2


class WithoutAssignments(RandomLoops):
    def _step(self, a, b, pool, depth):
        state = self._rng.bit_generator.state
        if self._rng.integers(13 if depth < 2 else 9) == 7:
            return [b]
        self._rng.bit_generator.state = state
        return super()._step(a, b, pool, depth)


@pytest.mark.parametrize("seed", range(16))
def test_random_loops_and_branches_give_what_they_do_example_by_example(seed, monkeypatch):
    program = WithoutAssignments(seed)
    x = np.stack([program.x, -program.x, program.x[::-1] % 3])

    def results():
        engine = Engine()
        engine.feed("a", program.a)
        return engine.run(ob.vmap(program), x)

    got = results()
    monkeypatch.setattr(vmap, "for_each_example", Mock(side_effect=ob.DataDependentError))
    assert_same(got, results())
