"""This module is `torch.outboard`, which PyTorch asks as it would ask `torch.cuda`."""

import contextlib
from typing import Any

import torch

from outboard.torch._lazy import sending
from outboard.torch._tensors import generator
from outboard.torch._tensors.tensor import NAME

_initialized = True  # Without this, a checkpoint would not restore the random generator.


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(index: Any) -> None:
    """Select a device. There is only one, and any other is refused."""
    torch.empty(0, device=torch.device(NAME, index) if isinstance(index, int) else index)


def get_device_name(device: Any = None) -> str:
    return "Outboard"


def is_bf16_supported() -> bool:
    return True


def device(index: Any) -> contextlib.AbstractContextManager[None]:
    """Select a device for a block. There is only one."""
    return contextlib.nullcontext()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def synchronize(device: Any = None) -> None:
    """Run all that has been recorded, and wait for it."""
    sending.send()


def empty_cache() -> None:
    """Do nothing. The server frees a tensor's memory when the program drops it."""


def manual_seed(seed: int) -> None:
    generator.seed(int(seed))


manual_seed_all = manual_seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    return generator.save()


def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    generator.restore(state)


def _is_in_bad_fork() -> bool:
    return False
