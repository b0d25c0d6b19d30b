"""Export a Hugging Face decoder to ONNX, with its cache of keys and values as inputs and outputs.

pip install torch transformers onnxscript
python examples/export_decoder.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2.onnx
"""

import sys

import torch
from transformers import AutoModelForCausalLM, DynamicCache


class WithPlainCache(torch.nn.Module):
    """Takes and returns the cache as pairs of tensors, since ONNX has no type for a `Cache`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = DynamicCache(past)
        given = {"attention_mask": attention_mask, "position_ids": position_ids}
        logits = self.model(input_ids, **given, cache=cache, use_cache=True).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]


def export_decoder(model, path):
    # The exporter fixes an axis whose example has the length 0 or 1, so these have more.
    ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 6, dtype=torch.int64)
    with torch.no_grad():
        model.eval()(ids, cache=(cache := DynamicCache()), use_cache=True)
    past = [(layer.keys, layer.values) for layer in cache.layers]
    names = [f"{i}.{kind}" for i in range(len(past)) for kind in ("key", "value")]
    new, old, both = {0: "batch", 1: "new"}, {0: "batch", 2: "past"}, {0: "batch", 1: "total"}
    torch.onnx.export(
        WithPlainCache(model).eval(),
        (ids, mask, mask.cumsum(1)[:, 3:] - 1, past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{name}" for name in names],
        output_names=["logits"] + [f"present.{name}" for name in names],
        dynamic_shapes=(new, both, new, [(old, old)] * len(past)),
        verbose=False,
    )


if __name__ == "__main__":
    repository, path = sys.argv[1:]
    export_decoder(AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32), path)
