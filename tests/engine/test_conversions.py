"""Weights that do not change are converted once. No copy goes stale, or costs a run its room."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import outboard as ob
from outboard_kernels.cuda.backend import CudaBackend
from outboard_kernels.cuda.planner import plan
from outboard_server.execution.planning import Planning
from outboard_server.execution.quotas.budget import Kind
from support import servers
from support.engine import Engine, blob
from support.host_gpu import HostDriver
from support.onnx_models import normal
from support.table import node

X, W = normal(2, 256), normal(256, 512, seed=1) / 16
HALF, CODES = W.astype(np.float16), (W * 200).astype(np.int8)
SETBACK = 33  # runs, after which even a weight that was trained has its copy


def widened(x):
    return x @ blob("w").astype(np.float32)


def rounded(x):
    with ob.autocast(ob.bfloat16):
        return x @ blob("w").T


def dequantized(x):
    scales = np.linspace(1, 2, 8 * 512, dtype=np.float32).reshape(8, 512)
    return x @ node("DequantizeLinear", axis=0, block_size=32)(blob("w"), scales)


def integer_product(x):
    return node("MatMulInteger")(
        (x * 9).astype(np.int8), blob("w").reshape(1, 256, 512), np.int8(1), np.int8(3)
    )


def looped(x):
    return ob.scan(
        lambda h, _: (h @ blob("w") @ blob("w").T, None), x.astype(np.float16), length=3
    )[0]


def kept_bytes(engine):
    """Of copies, which are the only cached charges that are as large as a weight."""
    charges = engine.account.memory.temporary_charges()
    return sum(c.nbytes for c in charges if c.kind is Kind.CACHED and c.nbytes >= W.size)


def converts(engine):
    """Whether the last program that was compiled computes anything as large as the weight."""
    views = ("load", "transpose", "reshape", "broadcast")
    instructions = engine.programs[-1].instructions
    return any(i.spec.size >= W.size and i.primitive not in views for i in instructions)


def warmed(engine, body, w, runs=2):
    engine.feed("w", w)
    graph = engine.traced(body, X)
    return [engine.run(graph, X)[0] for _ in range(runs)], graph


@pytest.mark.parametrize(
    ("body", "w", "nbytes"),
    [
        (lambda x: x.astype(np.float16) @ blob("w"), HALF, W.nbytes),
        (lambda x: x.astype(np.float16) @ blob("w").T, HALF.T.copy(), W.nbytes),
        (looped, HALF, W.nbytes),
        (widened, HALF, W.nbytes),
        (rounded, W.T.copy(), W.nbytes),
        (dequantized, CODES, W.nbytes),
        (integer_product, CODES, 2 * W.nbytes),
    ],
)
def test_the_second_run_makes_a_copy_and_gives_the_same_bits(body, w, nbytes):
    engine = Engine()
    (first,), graph = warmed(engine, body, w, runs=1)
    assert kept_bytes(engine) == 0
    for _ in range(3):
        assert_array_equal(engine.run(graph, X)[0], first, strict=True)
        assert (kept_bytes(engine), len(engine.programs), converts(engine)) == (nbytes, 3, False)
    engine.feed("w", w)
    assert kept_bytes(engine) == 0


def test_a_copy_serves_other_lengths_and_a_gradient():
    engine = Engine()
    _, graph = warmed(engine, lambda x: ob.grad(ob.tanh(widened(x)).sum(), x), HALF)
    w = HALF.astype(np.float32)
    for rows in (3, 4, 5, 6):
        x = normal(rows, 256)
        assert_allclose(engine.run(graph, x)[0], (1 - np.tanh(x @ w) ** 2) @ w.T, atol=1e-5)
        assert (kept_bytes(engine), converts(engine)) == (W.nbytes, False)


def test_weights_that_keep_changing_get_no_copy():
    def train(x):
        y = widened(x)
        blob("w", blob("w") * 0.5)
        return y

    engine = Engine()
    _, graph = warmed(engine, widened, HALF, runs=1)
    for _ in range(4):
        engine.feed("w", HALF)
        engine.run(graph, X)
    for _ in range(SETBACK):
        engine.run(train, X)
        for _ in range(3):
            engine.run(graph, X)
    assert (kept_bytes(engine), len(engine.programs)) == (0, 2)
    for _ in range(SETBACK):
        engine.run(graph, X)
    assert kept_bytes(engine) == W.nbytes


def test_packed_weights_get_no_copy():
    product = node("microsoft.MatMulNBits", K=256, N=1024, block_size=256)
    engine = Engine()
    warmed(engine, lambda x: product(x, blob("w"), normal(1024)), CODES.view(np.uint8), runs=4)
    assert (kept_bytes(engine), len(engine.programs)) == (0, 1)


def test_a_gpu_keeps_a_convolutions_weight_with_its_channels_last():
    servers.need(shutil.which("g++"), "g++")
    engine, images = Engine(CudaBackend(HostDriver())), normal(1, 128, 3, 3).astype(np.float16)
    engine.feed("w", HALF.reshape(256, 128, 2, 2))
    graph = engine.traced(lambda x: ob.conv(x, blob("w")), images)
    first, second = (engine.run(graph, images)[0] for _ in range(2))
    assert_array_equal(second, first)
    assert kept_bytes(engine) == HALF.nbytes
    assert max(label.nbytes for label in plan(engine.programs[-1]).labels) < HALF.nbytes


def test_a_full_device_drops_copies_first():
    engine = Engine(memory=HALF.nbytes + W.nbytes + 200_000)
    results, graph = warmed(engine, widened, HALF)
    assert kept_bytes(engine) == W.nbytes
    engine.feed("other", W)
    engine.run(lambda: blob("other").max())
    assert kept_bytes(engine) == 0
    assert_array_equal(engine.run(graph, X)[0], results[0])


def test_a_run_that_fits_only_without_copies_still_runs():
    engine = Engine(memory=HALF.nbytes + W.nbytes + 200_000)
    engine.feed("w", HALF)
    graph = engine.traced(lambda x: ob.tanh(ob.broadcast_to(widened(x).sum(), W.shape)).max(), X)
    results = [engine.run(graph, X)[0] for _ in range(4)]
    assert results == results[:1] * 4
    assert (kept_bytes(engine), len(engine.programs)) == (0, 3)


def neighbour_of(engine):
    """Return an engine with another user and another workspace, on the same device."""
    other = Engine()
    other.account.user, other.device = "other", engine.device
    other.workspace.home = engine.device
    return other


@pytest.mark.parametrize("w", [HALF, HALF[:, :300], HALF[:, :8]], ids=lambda w: str(w.shape))
def test_each_workspace_gets_its_copy_whatever_shapes_the_others_have(w):
    other = neighbour_of(engine := Engine())
    _, graph = warmed(other, widened, w.copy())
    warmed(engine, widened, HALF)
    assert (kept_bytes(engine), converts(engine)) == (W.nbytes, False)
    compiled = len(engine.programs)
    assert w is not HALF or compiled == 3  # Equal shapes share their executables.
    for each in (other, engine) * 2:
        each.run(graph, X)
    assert len(engine.programs) == compiled


def test_lengths_in_one_workspace_leave_the_templates_of_another_alone(monkeypatch):
    other = neighbour_of(engine := Engine())
    graph = engine.traced(ob.tanh, X)
    for rows in (3, 4):
        engine.run(graph, normal(rows, 9))
    for rows in (5, 6):
        other.run(graph, normal(rows, rows + 10))
    monkeypatch.delattr(Planning, "lower")
    assert_allclose(engine.run(graph, x := normal(7, 9))[0], np.tanh(x), atol=1e-6)


def test_a_weight_that_was_replaced_by_one_of_another_size_gets_a_copy():
    engine = Engine()
    warmed(engine, widened, HALF[:, :300].copy())
    results, _ = warmed(engine, widened, HALF, runs=SETBACK + 1)
    assert (kept_bytes(engine), converts(engine)) == (W.nbytes, False)
    assert_array_equal(results[-1], results[0])


def test_a_run_drops_only_the_copies_that_are_in_its_way():
    engine = Engine(memory=2 * (HALF.nbytes + W.nbytes) + 200_000)
    busy, other = neighbour_of(engine), neighbour_of(engine)
    for each in (engine, busy):
        warmed(each, widened, HALF)
    other.feed("w", np.ones(engine.device.memory.budget.limit, np.uint8))
    with pytest.raises(ob.OutOfMemoryError):
        other.run(lambda: blob("w").max())
    assert (kept_bytes(engine), kept_bytes(busy)) == (W.nbytes, W.nbytes)
    other.feed("w", W)
    other.run(lambda: blob("w").max())
    assert (kept_bytes(engine), kept_bytes(busy)) == (0, W.nbytes)


def test_a_run_that_fits_neither_with_copies_nor_without_drops_none():
    engine = Engine(memory=HALF.nbytes + W.nbytes + 200_000)
    _, graph = warmed(engine, widened, HALF)
    with pytest.raises(ob.OutOfMemoryError):
        engine.run(graph, normal(1024, 256))
    assert kept_bytes(engine) == W.nbytes


@pytest.fixture(scope="module")
def ada(tmp_path_factory):
    with servers.TeamServer(tmp_path_factory.mktemp("data"), "--quota", "32MiB") as server:
        yield server.connect("ada")


def check_product(ws):
    product = ws.function(lambda x: x @ ws["w"].astype(np.float32))
    expected = X @ ws.fetch("w").astype(np.float32)
    for _ in range(SETBACK + 1):
        assert_allclose(product(X), expected, atol=1e-4)


def test_no_write_leaves_a_stale_copy(ws):
    @ws.function
    def double():
        ws["w"] = ws["w"] * 2

    @ws.function
    def write_row(row):
        ws["w"] = ob.dynamic_update_slice(ws["w"], HALF[:1] + 1, row, axis=0)

    for change in (
        lambda: ws.feed("w", HALF),
        double,
        lambda: write_row(3),
        lambda: ws.feed("w", -HALF),
    ):
        change()
        check_product(ws)


def test_nor_does_a_fork_or_a_restore(ada):
    ws = ada.workspace("original")
    ws.feed("w", HALF)
    ws.checkpoint("start")
    check_product(ws)
    fork = ws.fork("fork")
    ws.feed("w", -HALF)
    for each in (ws, fork):
        check_product(each)
    ws.restore("start")
    check_product(ws)


def test_copies_give_way_to_anything_else_in_a_quota(ada):
    ws, w = ada.workspace("large"), np.ones((2048, 2048), np.float16)
    ws.feed("w", w)
    product = ws.function(lambda x: x @ ws["w"])
    for _ in range(3):
        assert_array_equal(product(w[:1]), w[:1] * 2048)
    ws.feed("other", np.ones(20 << 20, np.uint8))
    ws.delete("other")
    assert_array_equal(product(w[:1]), w[:1] * 2048)
