"""PyTorch's settings for this thread, on which it depends what a piece of code records."""

from collections.abc import Hashable

import torch

from outboard.torch._tensors.tensor import NAME


def current() -> Hashable:
    autocast = torch.is_autocast_enabled(NAME) and torch.get_autocast_dtype(NAME)
    gradients = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return gradients, autocast, torch.get_default_dtype(), torch.get_default_device()
