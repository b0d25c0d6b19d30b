"""Attention over several blocks of queries, against PyTorch's derivatives of the plain formula."""

import tracemalloc

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.agreement import disagreement, tolerance_for
from outboard_kernels.cpu.executable import CpuExecutable
from outboard_kernels.cuda import planner
from outboard_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from support import philox, servers
from support.engine import Engine
from support.table import node

torch = servers.need_module("torch")


def operands(queries, keys, dtype=FLOAT32, batch=2, heads=2, groups=1):
    rng = np.random.default_rng(0)
    shapes = (batch, heads, queries, 8), (batch, groups, keys, 8), (batch, groups, keys, 16)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def formula(q, k, v, bias=0.0, *, seen=True, softcap=None, kept=1.0):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / q.shape[3] ** 0.5
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + bias
    seen = torch.as_tensor(seen).expand(scores.shape)
    weights = torch.softmax(scores.masked_fill(~seen, -1e300), -1) * seen
    return (weights * torch.as_tensor(kept)) @ v


def assert_agrees(ws, attend, inputs, **reference):
    """Compare the output, and each input's gradient for a seed of the output's shape."""
    dtype = inputs[0].dtype
    seed = np.random.default_rng(1).normal(size=(*inputs[0].shape[:3], 16)).astype(dtype)

    @ws.function
    def step(seed, *inputs):
        y = attend(*inputs)
        return y, *ob.grad((y * seed).sum(), inputs)

    leaves = [torch.tensor(x.astype(float), requires_grad=True) for x in inputs]
    y = formula(*leaves, **reference)
    expected = y, *torch.autograd.grad(y, leaves, torch.tensor(seed.astype(float)))
    for result, value in zip(step(seed, *inputs), expected, strict=True):
        exact = value.detach().numpy()
        assert (result.dtype, result.shape) == (dtype, exact.shape)
        assert not disagreement(result, exact, tolerance_for(dtype), abs(exact).max() / 4)


def band(queries, keys, before, after, offset=0):
    lead = np.arange(keys) - np.arange(queries)[:, None] - offset
    return (lead >= -before) & (lead <= after)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(530, 530), (64, 128)])
def test_causal_attention_with_grouped_heads(ws, dtype, queries, keys):
    inputs, seen = operands(queries, keys, dtype, batch=1), np.tri(queries, keys, dtype=bool)
    assert_agrees(ws, lambda *x: ob.attention(*x, causal=True), inputs, seen=seen)


@pytest.mark.parametrize(("queries", "keys"), [(600, 40), (513, 600)])
def test_a_window_with_a_cap(ws, queries, keys):
    attend = node("Attention", left_window_size=20, right_window_size=3, softcap=1.5)
    seen = band(queries, keys, 20, 3)  # With few keys, the last queries see none.
    assert_agrees(ws, attend, operands(queries, keys, batch=1), seen=seen, softcap=1.5)


@pytest.mark.parametrize(("dtype", "queries"), [(FLOAT32, 1), (FLOAT32, 70), (BFLOAT16, 64)])
def test_a_window_after_past_keys(ws, dtype, queries):
    def attend(q, k, v):
        new, past = ([x[:, :, part] for x in (k, v)] for part in (np.s_[64:], np.s_[:64]))
        return node("Attention", is_causal=1, left_window_size=30)(q, *new, None, *past)

    inputs, seen = operands(queries, 64 + queries, dtype), band(queries, 64 + queries, 30, 0, 64)
    assert_agrees(ws, attend, inputs, seen=seen)


@pytest.mark.parametrize("queries", [1, 520])
def test_lengths_that_only_the_run_knows(ws, queries):
    ws.feed("lengths", lengths := np.array([0, 33, 50]))

    def attend(*inputs):
        return node("Attention", is_causal=1)(*inputs, None, None, None, ws["lengths"])

    seen = np.array([[band(queries, 50, 999, 0, n - queries)] for n in lengths])
    assert_agrees(ws, attend, operands(queries, 50, batch=3), seen=seen)


@pytest.mark.parametrize(("dtype", "queries"), [(FLOAT32, 1), (FLOAT16, 3), (FLOAT32, 520)])
def test_rows_past_the_lengths_may_hold_anything(ws, dtype, queries):
    @ws.function
    def step(lengths, *inputs):
        y = node("Attention", softcap=2.0)(*inputs, None, None, None, lengths)
        gradients = ob.grad((y * y).sum(), inputs)
        return y, *gradients, *(ob.grad(gradients[0].sum(), inputs) if queries == 1 else ())

    lengths, (q, k, v) = np.array([0, 33, 50]), operands(queries, 50, dtype, 3, heads=4, groups=2)
    counts = np.arange(50)[:, None] < lengths[:, None, None, None]
    garbage = np.resize(np.array([np.nan, np.inf, -np.inf], dtype), (50, 1))
    results = step(lengths, q, np.where(counts, k, garbage), np.where(counts, v, garbage))
    for result, expected in zip(results, step(lengths, q, k, v), strict=True):
        assert np.isfinite(expected).all()
        assert not disagreement(result, expected, tolerance_for(dtype))
    v[1, 0, 32, 5] = np.nan  # One that counts must still show.
    is_nan = np.isnan(step(lengths, q, k, v)[0])
    assert is_nan[1, :2, :, 5].all()
    assert is_nan.sum() == 2 * queries


@pytest.mark.parametrize("shape", [(30,), (2, 1, 1, 30), (2, 520, 30), (2, 1, 520, 1)])
def test_masks_that_broadcast(ws, shape):
    inputs, bias = operands(520, 30), np.random.default_rng(2).normal(size=shape).astype(FLOAT32)
    assert_agrees(ws, lambda *x: ob.attention(*x, bias > 0), inputs, seen=bias > 0)
    if shape[-1] > 1:  # A bias that is the same for all keys has no gradient but rounding errors.
        assert_agrees(ws, ob.attention, [*inputs, bias])


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_a_row_that_a_bias_swamps_has_even_weights_in_the_gradient_too(ws, dtype):
    bias = np.where(np.tri(4, 6, -1), 0, -1e38).astype(dtype)
    assert_agrees(ws, ob.attention, [*operands(4, 6, dtype), bias])


@pytest.mark.parametrize(("queries", "keys"), [(5, 7), (521, 45)])
def test_dropout_draws_the_same_bits_forwards_and_backwards(ws, queries, keys):
    def attend(*inputs):
        return ob.attention(*inputs, causal=True, dropout=0.3, seed=philox.SEED)

    kept, _ = philox.dropout(np.ones((2, 4, queries, keys)), 0.3)
    inputs = operands(queries, keys, heads=4, groups=2)
    assert_agrees(ws, attend, inputs, seen=np.tri(queries, keys, dtype=bool), kept=kept)


def test_a_layer_drops_weights_only_in_training(ws):
    plain, dropping = (ob.nn.Attention(ws, "a", 8, 2, dropout=rate) for rate in (0, 0.5))
    x = operands(5, 5)[0][0]
    expected = ws.function(lambda x: plain(x))(x)
    call = ws.function(lambda x: [dropping(x, training=training) for training in (False, True)])
    inferred, trained = call(x)
    np.testing.assert_array_equal(inferred, expected)
    assert not np.allclose(trained, expected)
    assert not np.allclose(trained, call(x)[1])
    with pytest.raises(ob.InvalidArgumentError, match="training=True or False"):
        ws.function(lambda x: dropping(x))(x)


def training_program(attend, length, dtype):
    engine = Engine()
    engine.run(lambda *x: ob.grad(attend(*x).sum(), x), *operands(length, length, dtype, batch=1))
    return engine.programs[-1]


@pytest.mark.parametrize(
    ("attend", "dtype"),
    [
        (lambda *x: ob.attention(*x, causal=True), BFLOAT16),
        (lambda *x: ob.attention(*x, causal=True, dropout=0.1), FLOAT32),
        (lambda q, k, v: ob.softmax(q @ k.mT / 4) @ v, FLOAT32),
    ],
)
def test_memory_is_linear_in_the_length(attend, dtype):
    short, long = (training_program(attend, length, dtype) for length in (1024, 4096))
    assert CpuExecutable(long).peak_bytes <= 5 * CpuExecutable(short).peak_bytes
    assert planner.plan(long).layout.nbytes <= 5 * planner.plan(short).layout.nbytes


def peak_bytes(program, inputs, yields):
    tracemalloc.start()
    CpuExecutable(program).run(inputs, [], lambda: yields.append(None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_a_run_stays_within_the_memory_that_it_is_charged_and_yields(dtype):
    def attend(*inputs):
        return ob.attention(*inputs, causal=True, dropout=0.1, seed=philox.SEED)

    program, yields = training_program(attend, 1024, dtype), []
    inputs = [
        np.ones(i.spec.shape, i.spec.dtype)
        for i in program.instructions
        if i.primitive in ("feed", "load")
    ]
    assert peak_bytes(program, inputs, yields) <= CpuExecutable(program).peak_bytes
    assert len(yields) > 2 * 1024 // 128


def test_decoding_copies_no_keys():
    engine, inputs = Engine(), operands(1, 4096, heads=4, groups=2)
    engine.run(lambda *x: ob.attention(*x), *inputs)
    assert peak_bytes(engine.programs[-1], inputs, []) < inputs[1].nbytes / 2
    kinds = [label.kind for label in planner.plan(engine.programs[-1]).labels]
    assert kinds == ["cuBLAS", "attention", "cuBLAS"]


def test_16_bit_operands_reach_the_libraries_as_they_are():
    fused, in_blocks = (
        planner.plan(training_program(ob.attention, length, BFLOAT16)) for length in (128, 100)
    )
    assert [problem.library for problem in fused.problems] == ["cuDNN"] * 2
    assert {(gemm.library, gemm.dtype) for gemm in in_blocks.problems} == {("cuBLAS", BFLOAT16)}
