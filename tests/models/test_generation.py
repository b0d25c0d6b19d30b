"""Streaming tokens from decoders, with ONNX Runtime and transformers as the references."""

import itertools
import re
import runpy
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import scipy.stats

import outboard as ob
from outboard._src.models.generation import stepping
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.remote_graph import RemoteGraph
from support import decoders, meters, servers
from support.decoders import LIMIT, VOCABULARY, greedy_in_onnx_runtime
from support.jobs import eventually
from support.onnx_models import dense, save
from support.proxy import Proxy


def prompt_of(length):
    return np.random.default_rng(length).integers(VOCABULARY, size=length).tolist()


@pytest.fixture
def path(tmp_path):
    servers.need_module("onnxruntime")
    return save(decoders.decoder(), tmp_path / "decoder.onnx")


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with servers.TeamServer(tmp_path_factory.mktemp("data")) as server:
        yield server


# The cache starts with room for 128 tokens, unless the first 64 new ones would not fit.
@pytest.mark.parametrize(
    ("length", "count"), [(1, 5), (2, 5), (64, 70), (65, 70), (127, 2), (127, 3)]
)
@pytest.mark.parametrize(
    "options", [{}, {"window": 5}, {"cache": "float16"}, {"branch": True}], ids=str
)
def test_greedy_tokens_equal_onnx_runtime_s(ws, path, options, length, count):
    save(decoders.decoder(**options), path)
    ours = ob.Decoder(ws.load_onnx(path)).generate(prompt_of(length), count, temperature=0)
    assert list(ours) == greedy_in_onnx_runtime(path, prompt_of(length), count)


@pytest.mark.parametrize("length", [1, 64])
@pytest.mark.parametrize("has_ids", [False, True])
def test_a_model_that_counts_its_cache_for_positions_gets_no_padding(ws, path, length, has_ids):
    save(decoders.decoder(positions=False, has_ids=has_ids), path)
    ours = ob.Decoder(ws.load_onnx(path)).generate(prompt_of(length), 70, temperature=0)
    assert list(ours) == greedy_in_onnx_runtime(path, prompt_of(length), 70)


@pytest.mark.parametrize(("length", "count"), [(1, 5), (64, 70)])
def test_group_query_attention_updates_the_cache_itself(ws, path, length, count):
    model = ws.load_onnx(save(decoders.grouped_decoder(), path))
    with pytest.raises(ob.UnsupportedError, match="give its last axis as head_size="):
        ob.Decoder(model)
    ours = ob.Decoder(model, head_size=16).generate(prompt_of(length), count, temperature=0)
    assert list(ours) == greedy_in_onnx_runtime(path, prompt_of(length), count, head_size=16)


def test_a_model_whose_mask_has_no_room_for_padding_reaches_its_limit(ws, path):
    save(decoders.decoder(table=True), path)
    tokens = ob.Decoder(ws.load_onnx(path)).generate(prompt_of(50), 200, temperature=0)
    assert list(itertools.islice(tokens, 151)) == greedy_in_onnx_runtime(path, prompt_of(50), 151)
    with pytest.raises(ob.LimitError, match="cannot take 201 tokens"):
        next(tokens)


@pytest.mark.parametrize(
    ("model", "size"),
    [(decoders.decoder(), 8), (decoders.decoder(branch=True), 8), (decoders.grouped_decoder(), 16)],
    ids=["plain", "branch", "grouped"],
)
@pytest.mark.parametrize("length", [33, 34, 40])
def test_a_long_prompt_goes_in_parts(ws, path, monkeypatch, model, size, length):
    monkeypatch.setattr(stepping, "_PROMPT_PART", 16)
    decoder = ob.Decoder(ws.load_onnx(save(model, path)), head_size=size)
    expected = greedy_in_onnx_runtime(path, prompt_of(length), 9, head_size=size)
    assert list(decoder.generate(prompt_of(length), 9, temperature=0)) == expected


def test_a_replaced_model_ends_a_text_and_serves_the_next(cpu_ws, path):
    decoder = ob.Decoder(cpu_ws.load_onnx(path), head_size=16)
    tokens = decoder.generate([1, 2], 200)
    next(tokens)
    cpu_ws.load_onnx(save(decoders.grouped_decoder(), path), replace=True)
    with pytest.raises(ob.StaleGraphError, match="replaced in mid-text"):
        list(tokens)
    expected = greedy_in_onnx_runtime(path, [1, 2], 9, head_size=16)
    assert list(decoder.generate([1, 2], 9, temperature=0)) == expected


def test_the_recipe_s_file_gives_the_tokens_of_transformers(ws, exported):
    module, path = exported
    import torch

    prompt, decoder = prompt_of(120), ob.Decoder(ws.load_onnx(path))
    expected = module.generate(torch.tensor([prompt]), max_new_tokens=20)[0, 120:].tolist()
    assert len(set(expected)) > 5
    assert list(decoder.generate(prompt, 20, temperature=0)) == expected


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    for name in ("torch", "transformers", "onnxscript"):
        servers.need_module(name)
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, initializer_range=0.3, eos_token_id=None, **sizes, **heads
    )
    module, path = (
        transformers.LlamaForCausalLM(config),
        tmp_path_factory.mktemp("llama") / "m.onnx",
    )
    with warnings.catch_warnings(action="ignore"):
        runpy.run_path(servers.ROOT / "examples/export_decoder.py")["export_decoder"](module, path)
    return module, path


def test_a_text_waits_for_a_few_round_trips_however_long_it_is(cpu_ws, path, monkeypatch):
    model, sent = cpu_ws.load_onnx(path), []
    run, describe = RemoteGraph.run, RemoteWorkspace.describe
    monkeypatch.setattr(RemoteGraph, "run", lambda *a, **k: sent.append("run") or run(*a, **k))
    monkeypatch.setattr(RemoteWorkspace, "describe", lambda *a: sent.append("?") or describe(*a))
    decoder = ob.Decoder(model)
    list(decoder.generate([1, 2, 3], 2))
    assert sent.count("?") <= 4
    sent.clear()
    list(decoder.generate([1, 2, 3], 100))
    assert sent == ["run"] * 4  # These upload the prompt and prepare the cache.


def test_the_guide_shows_the_recipe_that_is_tested():
    guide = (servers.ROOT / "docs/guides/generate-text.md").read_text()
    recipe = re.search(r"```py\n(.*?)```", guide, re.S)[1]
    assert "torch.onnx.export" in recipe
    assert recipe in (servers.ROOT / "examples/export_decoder.py").read_text()


LOGITS = np.array([0.5, 2, -np.inf, 1.5, -1, 1, 0, 1.8])


def probabilities(temperature=1, top_k=None, top_p=1):
    kept = sorted(range(len(LOGITS)), key=lambda token: -LOGITS[token])[:top_k]
    chances = scipy.special.softmax(LOGITS[kept] / temperature)
    while top_p < 1 and chances[:-1].sum() >= top_p:
        kept, chances = kept[:-1], chances[:-1]
    result = np.zeros(len(LOGITS))
    result[kept] = chances / chances.sum()
    return result


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_k": 100, "temperature": 3},
        {"top_p": 0.8},
        {"temperature": 2, "top_k": 5, "top_p": 0.6},
    ],
    ids=str,
)
def test_tokens_are_drawn_with_the_right_probabilities(load, settings):
    decoder = ob.Decoder(load(decoders.constant_decoder(LOGITS)))
    counts = np.bincount(list(decoder.generate([0], 750, seed=0, **settings)), minlength=8)
    expected = 750 * probabilities(**settings)
    assert not counts[expected == 0].any()
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.01


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-300}])
def test_the_narrowest_settings_leave_the_likeliest_token(load, settings):
    assert set(
        ob.Decoder(load(decoders.constant_decoder(LOGITS))).generate([0], 30, **settings)
    ) == {1}


def test_logits_that_are_not_finite_are_an_error(load):
    with pytest.raises(ob.CheckError, match="logits are not finite"):
        list(ob.Decoder(load(decoders.constant_decoder([0, np.nan, 1]))).generate([0], 3))


def test_a_seed_repeats_a_text_and_a_stop_token_ends_it(cpu_ws, path):
    decoder = ob.Decoder(cpu_ws.load_onnx(path))
    text, again, other = (list(decoder.generate([1], 40, seed=seed)) for seed in (0, 0, 1))
    assert text == again != other
    assert list(decoder.generate([1], 40, seed=0, stop=text[9])) == text[: text.index(text[9])]
    assert list(decoder.generate([1], 40, seed=0, stop={99, text[0]})) == []
    assert list(decoder.generate([1, 2], 0)) == []
    assert list(decoder.generate([1, *text[:25]], 15, seed=0)) == text[25:]


def test_generations_go_on_side_by_side(ws, path):
    decoder, prompts = ob.Decoder(ws.load_onnx(path)), [prompt_of(n) for n in (5, 6, 100)]
    expected = [greedy_in_onnx_runtime(path, prompt, 50) for prompt in prompts]
    in_turn = zip(*(decoder.generate(p, 50, temperature=0) for p in prompts), strict=True)
    assert np.transpose(list(in_turn)).tolist() == expected
    with ThreadPoolExecutor() as pool:
        texts = pool.map(lambda p: list(decoder.generate(p, 50, temperature=0)), prompts)
        assert list(texts) == expected


def test_a_text_ends_at_the_model_s_limit(cpu_ws, path):
    model = cpu_ws.load_onnx(path)
    assert len(list(ob.Decoder(model, max_length=200).generate(prompt_of(190), 99))) == 10
    with pytest.raises(ob.LimitError, match="200 tokens leaves no room"):
        ob.Decoder(model, max_length=200).generate(prompt_of(200), 1)
    with pytest.raises(ob.LimitError, match="cannot take 300 tokens"):
        next(ob.Decoder(model).generate(prompt_of(300), 1))
    tokens = ob.Decoder(model).generate(prompt_of(LIMIT - 2), 9)
    assert len(list(itertools.islice(tokens, 3))) == 3
    with pytest.raises(ob.LimitError, match=f"cannot take {LIMIT + 1} tokens"):
        next(tokens)


@pytest.mark.parametrize("user", ["ada", "bob"])
def test_a_generation_leaves_nothing_behind_even_for_a_reader(team, path, user):
    with team.connect("ada") as ada, team.connect(user) as client:
        owned = ada.workspace(f"for-{user}")
        owned.load_onnx(path)
        team.token("bob")
        owned.share("bob")
        decoder = ob.Decoder(client.workspace(f"ada/for-{user}").model("decoder"))
        blobs, before = owned.blobs(), meters.usage(team, user).memory_used
        tokens = decoder.generate([3, 4], 200, temperature=0)
        assert list(itertools.islice(tokens, 4)) == greedy_in_onnx_runtime(path, [3, 4], 4)
        assert meters.usage(team, user).memory_used > before + 2 * 128 * 8 * 4
        del tokens
        eventually(lambda: meters.usage(team, user).memory_used < before + 1000, 10)
        assert not meters.overview(team, user).calls
        assert owned.blobs() == blobs


@pytest.mark.parametrize("user", ["ada", "bob"])
def test_a_lost_connection_changes_no_token(team, path, user):
    team.token("bob")
    with team.connect("ada") as ada:
        ada.workspace("cut").load_onnx(path)
        ada.workspace("cut").share("bob")
    with Proxy(team.address) as proxy, ob.connect(proxy.address, team.token(user)) as client:
        decoder, text = ob.Decoder(client.workspace("ada/cut").model("decoder")), []
        for token in decoder.generate([3, 4], 150, temperature=0):
            text.append(token)
            if len(text) % 40 == 0:
                proxy.cut()
    assert text == greedy_in_onnx_runtime(path, [3, 4], 150)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompt": []}, "at least one token"),
        ({"prompt": "text"}, "a token must be an integer"),
        ({"prompt": [[1, 2]]}, "a token must be an integer"),
        ({"prompt": [1, VOCABULARY]}, "no token 50"),
        ({"prompt": [-1, 1]}, "no token -1"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": np.nan}, "temperature"),
        ({"temperature": None}, "temperature"),
        ({"top_p": "1"}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"seed": -1}, "seed"),
        ({"stop": "</s>"}, "a stop token must be an integer"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_at_the_call(cpu_ws, path, arguments, cause):
    with pytest.raises(ob.InvalidArgumentError, match=cause):
        ob.Decoder(cpu_ws.load_onnx(path)).generate(**{"prompt": [1], "max_tokens": 1} | arguments)


def renamed(old, new):
    model = decoders.decoder()
    for port in (*model.graph.input, *model.graph.output):
        port.name = port.name.replace(old, new)
    for names in (names for node in model.graph.node for names in (node.input, node.output)):
        names[:] = [name.replace(old, new) for name in names]
    return model


def with_fixed_length():
    model = decoders.decoder()
    model.graph.input[3].type.tensor_type.shape.dim[2].dim_value = 16
    return model


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (dense(), "no input 'input_ids'"),
        (renamed("past_key_values", "old"), "export it with its cache"),
        (renamed("attention_mask", "encoder_attention_mask"), "needs the input 'encoder_att"),
        (renamed("present.0.value", "other"), "no output 'present.0.value'"),
        (with_fixed_length(), r"float32\[b, 1, 16, 8\], not \[batch, heads, any length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_be_driven_is_refused(cpu_ws, tmp_path, model, cause):
    with pytest.raises(ob.UnsupportedError, match=cause):
        ob.Decoder(cpu_ws.load_onnx(save(model, tmp_path / "m.onnx")))
