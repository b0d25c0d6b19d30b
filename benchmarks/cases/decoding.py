"""Greedy decoding: against ONNX Runtime on two cores, and against transformers on the device."""

import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch

import outboard as ob
from benchmarks import machine
from benchmarks.bench import Bench
from benchmarks.figures import Figure, Row, Target
from benchmarks.models.llama import Llama
from benchmarks.peers import onnx_runtime, pytorch
from benchmarks.precisions import BFLOAT16, Precision
from benchmarks.sizes import Transformer
from benchmarks.timing import timed

_SHORT_PROMPT = 8
# The warm-up decodes this many tokens after each of these prompts, and so stays below that length.
_WARM_UP_TOKENS, _WARM_UP_PROMPTS = 4, (3, 4)

# From a prompt and a count to that many tokens.
Generate = Callable[[list[int], int], Iterator[int]]


class _Text(NamedTuple):
    tokens: list[int]
    seconds: dict[str, float]  # to the "first" token, and on average for each "later" one


def smollm2(bench: Bench) -> Iterator[Row]:
    path, target = bench.exports.file("smollm2"), Target("at most", 1.5)
    return _on_two_cores(bench, "SmolLM2-135M", path, target, "Decoder", "plain calls")


def smollm2_in_4_bits(bench: Bench) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        onnx_runtime.quantize_to_4_bits(bench.exports.file("smollm2"), path := f"{folder}/q4.onnx")
        yield from _on_two_cores(bench, "SmolLM2 4-bit", path, None, "Decoder")


def small_llama(bench: Bench) -> Iterator[Row]:
    return _on_the_device(bench, "smollm2")


def large_llama(bench: Bench) -> Iterator[Row]:
    return _on_the_device(bench, "llama")


def _on_two_cores(
    bench: Bench, name: str, path: str, target: Target | None, *ways: str
) -> Iterator[Row]:
    """Each of our rounds has a fresh server, which has seen none of the measured lengths."""
    model, lengths = _llama(bench, "smollm2"), (_SHORT_PROMPT, bench.sizes.long_prompt)
    rounds = range(bench.sizes.decoding_rounds)

    def one_round(generate: Generate) -> list[_Text]:
        for length in _WARM_UP_PROMPTS:
            list(generate(model.prompt(length), _WARM_UP_TOKENS))
        return [_timed_text(generate(model.prompt(n), bench.sizes.new_tokens)) for n in lengths]

    def our_round(way: str) -> list[_Text]:
        with bench.fresh_server("cpu") as server, server.workspace() as ws, ob.no_grad():
            loaded = ws.load_onnx(path)
            calls = partial(_call_by_call, loaded, ws.tensor, model.size)
            return one_round(_with_decoder(loaded) if way == "Decoder" else calls)

    with machine.confined_to(2):
        calls = partial(_call_by_call, onnx_runtime.like_a_model(path, 2), np.asarray, model.size)
        reference = [one_round(calls) for _ in rounds]
        for way in ways:
            with bench.attempt() as outcome:
                measured = [our_round(way) for _ in rounds]
            if outcome.error:
                yield Row(f"{name}, {way}", outcome)
                continue
            for k, length in enumerate(lengths):
                ours, theirs = ([texts[k] for texts in side] for side in (measured, reference))
                for which, goal in (("later", target), ("first", None)):
                    title = f"{name} after {length}, {way}, {which}"
                    figures = [_median(texts, which, theirs[0].tokens) for texts in (ours, theirs)]
                    yield Row(title, figures[0], "ONNX Runtime CPU", figures[1], goal)


def _on_the_device(bench: Bench, name: str) -> Iterator[Row]:
    for precision in bench.precisions(BFLOAT16):
        model = _llama(bench, f"{name}-bfloat16" if precision == BFLOAT16 else name)
        path, measure = model.onnx_file(), partial(_whole_calls, bench, model, precision)
        theirs = measure(partial(_with_transformers, model.module.to(bench.device)))
        with bench.server.workspace() as ws:
            ours = measure(_with_decoder(ws.load_onnx(path)))
        model.module.to("cpu")
        pytorch.release_memory(bench.device)
        title, target = f"{model.name} decoding, a token", bench.gpu_target(Target("at most", 0.25))
        yield Row(title, ours, "transformers", theirs, target, precision=precision.name)


def _whole_calls(bench: Bench, model: Llama, precision: Precision, generate: Generate) -> Figure:
    """The time of a warm call, with its prompt, over the number of its tokens."""
    prompt, count = model.prompt(_SHORT_PROMPT), bench.sizes.new_tokens
    with bench.attempt() as figure:
        figure.first_call, tokens = timed(lambda: list(generate(prompt, count)))
        model.check_tokens(prompt, tokens, figure, precision.tolerance)
        figure.value = bench.call_seconds(lambda: list(generate(prompt, count)), [()]) / len(tokens)
    return figure


def _llama(bench: Bench, name: str) -> Llama:
    return cast(Llama, bench.exports.model(name))


def _with_decoder(model: ob.Model) -> Generate:
    return partial(ob.Decoder(model).generate, temperature=0)


def _with_transformers(module: Any, prompt: list[int], count: int) -> Iterator[int]:
    ids = torch.tensor([prompt], device=module.device)
    text = module.generate(ids, max_new_tokens=count, do_sample=False)
    return iter(text[0, len(prompt) :].tolist())


def _call_by_call(
    model: Callable[..., Mapping[str, Any]],
    as_tensor: Callable[[np.ndarray], Any],
    size: Transformer,
    tokens: list[int],
    count: int,
) -> Iterator[int]:
    """The loop that a user would write, which passes each call's cache on to the next."""
    names = [f"{layer}.{kind}" for layer in range(size.layers) for kind in ("key", "value")]
    empty = as_tensor(np.zeros((1, size.key_heads, 0, size.width // size.heads), np.float32))
    cache = dict.fromkeys(names, empty)
    for length in range(len(tokens), len(tokens) + count):
        outputs = model(
            input_ids=np.array([tokens]),
            attention_mask=np.ones((1, length), np.int64),
            position_ids=np.arange(length - len(tokens), length)[None],
            **{f"past_key_values.{name}": tensor for name, tensor in cache.items()},
        )
        cache = {name: outputs[f"present.{name}"] for name in names}
        tokens = [int(np.asarray(outputs["logits"][0, -1]).argmax())]
        yield tokens[0]


def _timed_text(stream: Iterator[int]) -> _Text:
    to_first, first = timed(lambda: next(stream))
    to_last, later = timed(lambda: list(stream))
    return _Text([first, *later], {"first": to_first, "later": to_last / len(later)})


def _median(texts: list[_Text], which: str, expected: list[int]) -> Figure:
    wrong = [f"the tokens are {t.tokens}, not {expected}" for t in texts if t.tokens != expected]
    median = statistics.median(text.seconds[which] for text in texts)
    return Figure(median, error=next(iter(wrong), None))
