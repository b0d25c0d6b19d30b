"""Optimizers whose state is named blobs, with PyTorch's formulas; clipping; and schedules."""

from outboard.optim.algorithms import SGD, Adam, AdamW
from outboard.optim.clipping import clip_by_norm, clip_by_value
from outboard.optim.optimizer import Optimizer
from outboard.optim.schedules import Schedule, cosine_decay, linear_decay, step_decay, with_warmup

__all__ = [
    "SGD", "Adam", "AdamW", "Optimizer", "Schedule", "clip_by_norm", "clip_by_value",
    "cosine_decay", "linear_decay", "step_decay", "with_warmup",
]  # fmt: skip
