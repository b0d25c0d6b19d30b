"""Llamas from transformers, with random weights, exported by the recipe that users are given."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import transformers
from examples.export_decoder import export_decoder

from benchmarks.figures import Figure
from benchmarks.models.model import ExportedModel
from benchmarks.sizes import Transformer


class Llama(ExportedModel):
    def __init__(
        self, name: str, size: Transformer, dtype: str, onnx_file: Callable[[], str]
    ) -> None:
        super().__init__(onnx_file)
        self.name, self.size, self._dtype = name, size, dtype

    def in_pytorch(self) -> torch.nn.Module:
        config = transformers.LlamaConfig(
            vocab_size=self.size.vocabulary,
            hidden_size=self.size.width,
            intermediate_size=self.size.hidden_width,
            num_hidden_layers=self.size.layers,
            num_attention_heads=self.size.heads,
            num_key_value_heads=self.size.key_heads,
            initializer_range=self.size.width**-0.5,
            tie_word_embeddings=True,
            eos_token_id=None,
        )
        return transformers.AutoModelForCausalLM.from_config(config, dtype=self._dtype).eval()

    def export(self, path: str) -> None:
        export_decoder(self.module, path)

    def prompt(self, length: int) -> list[int]:
        return np.random.default_rng(length).integers(self.size.vocabulary, size=length).tolist()

    def check_tokens(
        self, prompt: Sequence[int], tokens: Sequence[int], figure: Figure, tolerance: float
    ) -> None:
        """Each must be about as likely as PyTorch's best after those before it.

        In 16 bits two sides may break a near tie differently, and go on with other texts. Either
        of the two logits may be off by the tolerance.
        """
        with torch.inference_mode():
            text = torch.tensor([[*prompt, *tokens[:-1]]], device=self.module.device)
            logits = self.module(text).logits[0, len(prompt) - 1 :].float().cpu().numpy()
        figure.compare([logits[range(len(tokens)), tokens]], [logits.max(axis=1)], 2 * tolerance)
