"""This module is `torch.outboard`, which PyTorch asks as it would ask `torch.cuda`."""

from typing import Any

import torch

from outboard.torch._lazy import sending
from outboard.torch._tensors import generator


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def synchronize(device: Any = None) -> None:
    """Run all that has been recorded, and wait for it."""
    sending.send()


def manual_seed_all(seed: int) -> None:
    generator.seed(seed)


def get_rng_state(device: Any = None) -> torch.Tensor:
    return generator.state().clone()


def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    generator.state().copy_(state)


def _is_in_bad_fork() -> bool:
    return False
