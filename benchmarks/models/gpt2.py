"""GPT-2 without dropout, written in the same way on both sides."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import outboard as ob
from benchmarks.models.model import Batch, Model, feed_weights
from benchmarks.sizes import Sizes, Transformer


class Gpt2(Model):
    name, learning_rate = "GPT-2", 1e-4

    def __init__(self, sizes: Sizes) -> None:
        self._size, self.batch_size, self._tokens = sizes.gpt2, sizes.gpt2_batch, sizes.gpt2_tokens

    def in_pytorch(self) -> torch.nn.Module:
        return _TorchGpt2(self._size, self._tokens)

    def in_outboard(self, ws: ob.Workspace) -> ob.nn.Module:
        feed_weights(ws, self.module)
        return _Gpt2(ws, self._size, self._tokens)

    def training_batches(self) -> list[Batch]:
        """Each token's label is the next token."""
        shape = 2, self.batch_size, self._tokens + 1
        texts = np.random.default_rng(0).integers(self._size.vocabulary, size=shape)
        return [(text[:, :-1].copy(), text[:, 1:].flatten()) for text in texts]

    def pytorch_optimizer(self, weights: Iterable[Any], capturable: bool) -> torch.optim.Optimizer:
        return torch.optim.AdamW(weights, self.learning_rate, capturable=capturable)

    def outboard_optimizer(self, ws: ob.Workspace, weights: list[str]) -> ob.optim.Optimizer:
        return ob.optim.AdamW(ws, weights, self.learning_rate)


class Block(ob.nn.Module):
    def __init__(self, ws: ob.Workspace, name: str, size: Transformer) -> None:
        self.norm1 = ob.nn.LayerNorm(ws, f"{name}.norm1", size.width)
        self.attention = ob.nn.Attention(ws, f"{name}.attention", size.width, size.heads)
        self.norm2 = ob.nn.LayerNorm(ws, f"{name}.norm2", size.width)
        self.up = ob.nn.Linear(ws, f"{name}.up", size.width, size.hidden_width)
        self.down = ob.nn.Linear(ws, f"{name}.down", size.hidden_width, size.width)

    def __call__(self, x: ob.Tensor) -> ob.Tensor:
        x = x + self.attention(self.norm1(x), causal=True)
        return x + self.down(ob.gelu(self.up(self.norm2(x)), approximate=True))


class _Gpt2(ob.nn.Module):
    def __init__(self, ws: ob.Workspace, size: Transformer, tokens: int) -> None:
        self.tokens = ob.nn.Embedding(ws, "tokens", size.vocabulary, size.width)
        self.positions = ob.nn.Embedding(ws, "positions", tokens, size.width)
        self.blocks = ob.nn.Sequential(
            *(Block(ws, f"blocks.{k}", size) for k in range(size.layers))
        )
        self.norm = ob.nn.LayerNorm(ws, "norm", size.width)

    def __call__(self, ids: ob.Tensor) -> ob.Tensor:
        x = self.norm(self.blocks(self.tokens(ids) + self.positions.weight))
        return x.reshape(-1, x.shape[-1]) @ self.tokens.weight.T


class _TorchAttention(torch.nn.Module):
    def __init__(self, size: Transformer) -> None:
        super().__init__()
        self._heads = size.heads
        self.query, self.key, self.value, self.output = (
            torch.nn.Linear(size.width, size.width) for _ in range(4)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            layer(x).unflatten(2, (self._heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.output(attended.transpose(1, 2).flatten(2))


class TorchBlock(torch.nn.Module):
    def __init__(self, size: Transformer) -> None:
        super().__init__()
        self.norm1 = torch.nn.LayerNorm(size.width)
        self.attention = _TorchAttention(size)
        self.norm2 = torch.nn.LayerNorm(size.width)
        self.up = torch.nn.Linear(size.width, size.hidden_width)
        self.down = torch.nn.Linear(size.hidden_width, size.width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class _TorchGpt2(torch.nn.Module):
    def __init__(self, size: Transformer, tokens: int) -> None:
        super().__init__()
        self.tokens = torch.nn.Embedding(size.vocabulary, size.width)
        self.positions = torch.nn.Embedding(tokens, size.width)
        self.blocks = torch.nn.Sequential(*(TorchBlock(size) for _ in range(size.layers)))
        self.norm = torch.nn.LayerNorm(size.width)
        for table in (self.tokens, self.positions):
            torch.nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.blocks(self.tokens(ids) + self.positions.weight))
        return x.flatten(0, 1) @ self.tokens.weight.T
