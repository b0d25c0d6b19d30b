"""The device is `torch.accelerator`'s, so even programs that never use it ask it for these.

PyTorch would answer from an allocator and from streams, which only C++ can provide.
"""

import torch

from outboard.torch._device import module

_kernels = torch.library.Library("aten", "IMPL")


def install() -> None:
    torch._C._accelerator_synchronizeDevice = module.synchronize
    torch._C._accelerator_isAllocatorInitialized = lambda: False  # So there are no statistics.
    torch._C._accelerator_resetPeakStats = torch._C._accelerator_resetAccumulatedStats = _ignore
    # Pinning would not speed up an upload, but `DataLoader(pin_memory=True)` must work.
    _kernels.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")


def _ignore(device: int) -> None:
    pass
