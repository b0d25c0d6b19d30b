"""Exports a Hugging Face decoder to ONNX, with its cache of keys and values as inputs and outputs.

    pip install torch transformers onnxscript
    python examples/export_decoder.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2.onnx

examples/generate_text.py streams text from such a file.
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache


class WithPlainCache(torch.nn.Module):
    """Takes and returns the cache as pairs of tensors, since the exporter refuses a `Cache`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any, mask: Any, positions: Any, past: Any) -> Any:
        cache = DynamicCache(past)
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        logits = self.model(**inputs, cache=cache, use_cache=True).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]


def export_decoder(model: torch.nn.Module, path: str) -> None:
    decoder = WithPlainCache(model).eval()
    # The exporter fixes an axis whose example has the length 0 or 1, so these are longer.
    ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 6, dtype=torch.int64)
    positions = torch.tensor([[3, 4, 5]] * 2)
    with torch.no_grad():
        _, past = decoder(ids, None, None, None)
    names = [f"{layer}.{kind}" for layer in range(len(past)) for kind in ("key", "value")]
    new, total, old = {0: "batch", 1: "new"}, {0: "batch", 1: "total"}, {0: "batch", 2: "past"}
    torch.onnx.export(
        decoder,
        (ids, mask, positions, past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{name}" for name in names],
        output_names=["logits"] + [f"present.{name}" for name in names],
        dynamic_shapes=(new, total, new, [(old, old)] * len(past)),
        verbose=False,
    )


if __name__ == "__main__":
    repository, path = sys.argv[1:]
    export_decoder(AutoModelForCausalLM.from_pretrained(repository, dtype="float32"), path)
