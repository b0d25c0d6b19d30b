"""Small PyTorch models with their batches, written as if there were no device "outboard"."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 97


class Task(NamedTuple):
    model: nn.Module
    batch: Callable[[], tuple]  # It draws the tensors of one batch.
    loss: Callable[..., torch.Tensor]  # of the model and a batch
    optimizer: Callable = lambda parameters: torch.optim.AdamW(parameters, 1e-3)


def losses(task, device, wrap=lambda step: step, steps=5):
    """Train a copy of the task's model, by `wrap(step)`, and return each step's loss."""
    model = copy.deepcopy(task.model).to(device).train()
    optimizer = task.optimizer(model.parameters())

    def step(*batch):
        optimizer.zero_grad()
        loss = task.loss(model, *batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    torch.manual_seed(1)
    batches, run = [task.batch() for _ in range(steps)], wrap(step)
    return [run(*(x.to(device) for x in batch)).item() for batch in batches]


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.branch = nn.Sequential(
            *normalized(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            *normalized(outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Sequential(*normalized(inputs, outputs, 1, 2) if stride > 1 else ())

    def forward(self, x):
        y = self.branch(x)
        y += self.shortcut(x)
        return y.relu_()


def normalized(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet18(width=16):
    layers = [*normalized(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stride in (1, 2, 2, 2):
        layers.append(Residual(width, width := width * stride, stride))
        layers.append(Residual(width, width, 1))
    return Task(
        nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)),
        lambda: (torch.randn(8, 3, 64, 64), torch.randint(10, (8,))),
        lambda model, images, labels: functional.cross_entropy(model(images), labels),
        lambda parameters: torch.optim.SGD(parameters, 1e-3, momentum=0.9, weight_decay=1e-4),
    )


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16, padding_idx=0)
        self.lstm = nn.LSTM(16, 24, num_layers=2, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(48, 7)

    def forward(self, words):
        return self.tags(self.lstm(self.embedding(words))[0]).log_softmax(-1)


def lstm_tagger():
    return Task(
        Tagger(),
        lambda: (torch.randint(VOCABULARY, (4, 12)), torch.randint(7, (4, 12))),
        lambda model, words, tags: functional.nll_loss(model(words).transpose(1, 2), tags),
    )


def padded_text():
    """Token ids, and the mask of those that are no padding."""
    lengths = torch.tensor([[12], [9], [5], [11]])
    return torch.randint(3, VOCABULARY, (4, 12)), (torch.arange(12) < lengths).long()


def language_model(architecture, **settings):
    kind = getattr(pytest.importorskip("transformers"), architecture)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

    def loss(model, ids, mask):
        return model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss

    return Task(kind(kind.config_class(**sizes | tokens | settings)), padded_text, loss)


def bert():
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return language_model("BertForMaskedLM", intermediate_size=64, **dropout)


def gpt2():
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return language_model("GPT2LMHeadModel", initializer_range=0.2, **dropout)


def llama():
    settings = {"intermediate_size": 64, "num_key_value_heads": 2, "initializer_range": 0.2}
    return language_model("LlamaForCausalLM", **settings)


def mixtral():
    settings = {"intermediate_size": 16, "num_key_value_heads": 2, "num_local_experts": 4}
    return language_model("MixtralForCausalLM", **settings)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2d(3, 8, 3, padding="same"), nn.GroupNorm(2, 8), nn.SiLU())
        self.coarse = nn.Sequential(
            nn.AvgPool2d(4),
            nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
            nn.ConvTranspose2d(8, 4, 2, 2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )
        self.head = nn.Conv2d(12, 1, 1)

    def forward(self, x):
        fine = self.fine(x)
        return self.head(torch.cat([fine, self.coarse(fine)], 1))


def unet():
    return Task(
        UNet(),
        lambda: (torch.randn(2, 3, 16, 16), torch.rand(2, 1, 16, 16)),
        lambda model, x, masks: functional.binary_cross_entropy_with_logits(model(x), masks),
    )


def critic():
    """A Wasserstein GAN's critic, whose loss has a penalty on its gradient."""
    first = nn.utils.parametrizations.spectral_norm(nn.Conv2d(1, 4, 4, 2, 1))
    layers = first, nn.LeakyReLU(0.2), nn.InstanceNorm2d(4, affine=True), nn.MaxPool2d(2)

    def loss(model, real, fake):
        mixed = (0.3 * real + 0.7 * fake).requires_grad_()
        (slopes,) = torch.autograd.grad(model(mixed).sum(), mixed, create_graph=True)
        penalty = (slopes.flatten(1).norm(dim=1) - 1).square().mean()
        return model(fake).mean() - model(real).mean() + penalty

    return Task(
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 1)),
        lambda: (torch.randn(4, 1, 8, 8), torch.rand(4, 1, 8, 8)),
        loss,
    )


TASKS = [resnet18, lstm_tagger, bert, gpt2, llama, mixtral, unet, critic]
