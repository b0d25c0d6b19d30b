"""The examples, each as a program of its own."""

import re

import pytest
import torch

from support import servers


def run_example(name, server, *arguments):
    script = (servers.ROOT / "examples" / name).read_text()
    return servers.run_python(script, *arguments, env=server.environment)


def test_the_classifier_learns_digits(server):
    servers.need_module("sklearn")
    printed = run_example("pytorch_digits.py", server)
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 97


@pytest.fixture
def tiny_llama(tmp_path):
    """A folder with a random model, and a tokenizer that has a token for each byte."""
    transformers, tokenizers = map(servers.need_module, ("transformers", "tokenizers"))
    letters = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    transformers.GPT2Tokenizer(
        vocab={letter: k for k, letter in enumerate(letters)},
        merges=[],
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), "<end>"),
        chat_template="{{ messages[0].content }}",
    ).save_pretrained(tmp_path / "base")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    settings = {"vocab_size": len(letters), "num_hidden_layers": 2, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **settings))
    model.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def test_an_adapter_learns_and_gives_the_same_tokens_on_the_cpu(server, tiny_llama, tmp_path):
    servers.need_module("peft")
    options = "--repository", tiny_llama, "--steps=5"
    printed = run_example("pytorch_lora.py", server, tmp_path / "adapter", *options)
    losses = list(map(float, re.findall(r"loss ([\d.]+)", printed)))
    assert losses[-1] < losses[0] - 0.3
    on_the_box, on_the_cpu = re.findall(r"on the \w+: (.*)", printed)
    assert on_the_box == on_the_cpu
