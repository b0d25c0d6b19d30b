"""BERT-base from transformers."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import transformers

import outboard as ob
from benchmarks.models.model import Batch, ExportedModel, Model, feed_weights
from benchmarks.sizes import Sizes


class Bert(ExportedModel):
    """Without dropout. Outboard runs and fine-tunes its ONNX export."""

    name, classes, learning_rate = "BERT-base", 3, 1e-5

    def __init__(self, sizes: Sizes, onnx_file: Callable[[], str]) -> None:
        super().__init__(onnx_file)
        self.batch_size, self._tokens = sizes.bert_batch, sizes.tokens
        self._config = _config(sizes, self.classes)

    def in_pytorch(self) -> torch.nn.Module:
        return _TorchClassifier(self._config, self.classes)

    def in_outboard(self, ws: ob.Workspace) -> ob.nn.Module:
        feed_weights(ws, self.module.head, "head.")
        head = ob.nn.Linear(ws, "head", self._config.hidden_size, self.classes)
        return _Classifier(ws.load_onnx(self.onnx_file()), head)

    def inputs(self, random: np.random.Generator, count: int) -> Batch:
        return _inputs(random, (count, self._tokens), self._config)

    def pytorch_optimizer(self, weights: Iterable[Any], capturable: bool) -> torch.optim.Optimizer:
        return torch.optim.AdamW(weights, self.learning_rate, capturable=capturable)

    def outboard_optimizer(self, ws: ob.Workspace, weights: list[str]) -> ob.optim.Optimizer:
        return ob.optim.AdamW(ws, weights, self.learning_rate)

    @property
    def exported_module(self) -> torch.nn.Module:
        return self.module.body

    def export(self, path: str) -> None:
        """For any batch and length, and not optimized, so that each weight trains as PyTorch's."""
        axes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
        torch.onnx.export(
            self.exported_module.eval(),
            tuple(map(torch.from_numpy, self.inputs(np.random.default_rng(0), 2))),
            path,
            output_names=["states", "pooled"],
            dynamic_shapes=(axes, axes),
            optimize=False,
            verbose=False,
        )


class StockBert(Model):
    """transformers' own classifier, which only PyTorch runs, on a device of its own or on ours."""

    classes, learning_rate, batch_size = 3, 1e-5, 8

    def __init__(self, sizes: Sizes, dropout: float = 0.0) -> None:
        self.name = "BERT-base (dropout)" if dropout else "BERT-base"
        self._tokens, self._config = sizes.tokens, _config(sizes, self.classes, dropout)

    def in_pytorch(self) -> torch.nn.Module:
        return _Logits(transformers.BertForSequenceClassification(self._config))

    def inputs(self, random: np.random.Generator, count: int) -> Batch:
        return _inputs(random, (count, self._tokens), self._config)

    def pytorch_optimizer(self, weights: Iterable[Any], capturable: bool) -> torch.optim.Optimizer:
        return torch.optim.AdamW(weights, self.learning_rate, capturable=capturable)


def _config(sizes: Sizes, classes: int, dropout: float = 0.0) -> transformers.BertConfig:
    return transformers.BertConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.bert_width,
        num_hidden_layers=sizes.bert_layers,
        num_attention_heads=sizes.bert_width // 64,
        intermediate_size=4 * sizes.bert_width,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        num_labels=classes,
        use_cache=False,
        attn_implementation="sdpa",
    )


def _inputs(
    random: np.random.Generator, shape: tuple[int, int], config: transformers.BertConfig
) -> Batch:
    """Token ids and an attention mask, in which the last row ends with padding."""
    ids = random.integers(1, config.vocab_size, shape)
    mask = np.ones_like(ids)
    mask[-1, -2:] = 0
    return ids, mask


class _Logits(torch.nn.Module):
    def __init__(self, classifier: torch.nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.classifier(input_ids=ids, attention_mask=mask).logits


class _TorchBody(torch.nn.Module):
    def __init__(self, config: transformers.BertConfig) -> None:
        super().__init__()
        self.bert = transformers.BertModel(config)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.bert(input_ids=ids, attention_mask=mask)
        return outputs.last_hidden_state, outputs.pooler_output


class _TorchClassifier(torch.nn.Module):
    def __init__(self, config: transformers.BertConfig, classes: int) -> None:
        super().__init__()
        self.body = _TorchBody(config)
        self.head = torch.nn.Linear(config.hidden_size, classes)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        _, pooled = self.body(ids, mask)
        return self.head(pooled)


class _Classifier(ob.nn.Module):
    def __init__(self, body: ob.Model, head: ob.nn.Linear) -> None:
        self.body, self.head = body, head

    @property
    def parameters(self) -> list[str]:
        return [*self.body.parameters, *self.head.parameters]

    def __call__(self, ids: ob.Tensor, mask: ob.Tensor) -> ob.Tensor:
        return self.head(self.body(ids, mask)["pooled"])
