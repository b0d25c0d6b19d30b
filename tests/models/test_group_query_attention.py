"""Decodes with a language model in the form that onnxruntime-genai's builder writes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from outboard_server.compiler.scope import Scope
from support import servers
from support.engine import Engine
from support.graphs import block, op
from support.onnx_models import normal, parse, save

NAME = "microsoft.GroupQueryAttention"
TOKENS = np.random.default_rng(0).integers(0, 20, (2, 9))
DECODER = """m
    (int64[b, s] ids, int64[b, t] mask, float[b, 1, p, 16] keys, float[b, 1, p, 16] values)
    => (float[b, s, 20] logits, float[b, 1, n, 16] new_keys, float[b, 1, n, 16] new_values) {
    counts = ReduceSum(mask, second)
    last = Sub(counts, second)
    seqlens_k = Cast<to=6>(last)
    shape = Shape(mask)
    width = Gather(shape, one)
    total = Cast<to=6>(width)
    x = Gather(embedding, ids)
    normed = SimplifiedLayerNormalization(x, first_norm)
    qkv = MatMul(normed, projection)
    mixed, new_keys, new_values = com.microsoft.GroupQueryAttention
        <num_heads=2, kv_num_heads=1, do_rotary=1, local_window_size=5>
        (qkv, , , keys, values, seqlens_k, total, cos, sin)
    y = com.microsoft.SkipSimplifiedLayerNormalization(x, mixed, last_norm)
    logits = MatMul(y, head)
}"""


@pytest.fixture
def path(tmp_path):
    angles = np.outer(np.arange(200), 0.5 ** np.arange(8)).astype(np.float32)
    model = parse(
        DECODER,
        second=[1],
        one=1,
        cos=np.cos(angles),
        sin=np.sin(angles),
        embedding=normal(20, 32, seed=1),
        first_norm=normal(32, seed=2),
        projection=normal(32, 64, seed=3) / 6,
        last_norm=normal(32, seed=4),
        head=normal(32, 20, seed=5) / 6,
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    return save(model, tmp_path / "m.onnx")


@pytest.mark.parametrize("room", [0, 12], ids=["a growing cache", "a fixed buffer"])
def test_decoding_gives_what_onnx_runtime_does_for_the_whole_text(ws, path, room):
    empty = np.zeros((2, 1, 0, 16), np.float32)
    whole = {"ids": TOKENS, "mask": np.ones_like(TOKENS), "keys": empty, "values": empty}
    expected = servers.need_module("onnxruntime").InferenceSession(path).run(None, whole)

    model, logits = ws.load_onnx(path), []
    keys = values = np.full((2, 1, room, 16), 1e9, np.float32)  # Unused rows must not count.
    for start, end in [(0, 3), *((k, k + 1) for k in range(3, 9))]:
        results = model(TOKENS[:, start:end], np.ones((2, end), np.int64), keys, values)
        keys, values = results["new_keys"], results["new_values"]
        logits.append(results["logits"])
    assert keys.shape[2] == max(room, 9)
    ours = np.concatenate(logits, 1), keys[:, :, :9], values[:, :, :9]
    for got, want in zip(ours, expected, strict=True):
        assert_allclose(got, want, atol=1e-5)


def test_the_tables_of_angles_are_no_parameters(cpu_ws, path):
    weights = {"embedding", "first_norm", "projection", "last_norm", "head"}
    assert set(cpu_ws.load_onnx(path).parameters) == {f"m/{name}" for name in weights}


@pytest.fixture
def lowerings(monkeypatch):
    calls, run = [], Scope.run
    monkeypatch.setattr(Scope, "run", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


def test_a_growing_cache_is_not_lowered_again_for_each_length(lowerings):
    layer = op("y k v", NAME, "qkv _ _ past past last total", num_heads=1, kv_num_heads=1)
    graph, engine = block("qkv past last mask", [op("total", "Size", "mask"), layer], "k"), Engine()
    for length in range(20, 40):
        feeds = normal(1, 1, 12), normal(1, 1, length, 4), np.int32([length]), np.ones(length + 1)
        assert engine.run(graph, *feeds)[0].shape == (1, 1, length + 1, 4)
    assert len(lowerings) == 2


def test_one_plan_serves_each_token_of_a_buffer_whose_total_length_is_data(lowerings):
    layers = [
        op(
            f"y{k} @keys{k} @values{k}",
            NAME,
            f"qkv _ _ @keys{k} @values{k} last total",
            num_heads=1,
            kv_num_heads=1,
        )
        for k in range(3)
    ]
    engine, tokens = Engine(), normal(6, 1, 1, 12)
    for k in range(3):
        for name in ("keys", "values"):
            engine.feed(f"{name}{k}", np.zeros((1, 1, 8, 4), np.float32))
    for last, qkv in enumerate(tokens):
        engine.run(block("qkv last total", layers, "y2"), qkv, np.int32([last]), np.int32(last + 1))
    assert_allclose(engine.fetch("values1")[0, 0, :6], tokens[:, 0, 0, 8:])
    assert (len(lowerings), len(engine.programs)) == (1, 2)  # The first asks if the cache grows.
