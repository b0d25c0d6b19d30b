"""Makes room for the device in libraries that have a fixed list of devices."""

import importlib.util
import os
from typing import Any, Self

import torch

from outboard.torch._tensors.tensor import NAME


def install() -> None:
    # With this on, transformers looks for a device's compiled kernels whenever a model is loaded or
    # changes its mode, and refuses a device that it does not know.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    if importlib.util.find_spec("safetensors"):
        _teach_safetensors(importlib.import_module("safetensors.torch"))


def _teach_safetensors(module: Any) -> None:
    """Let `load_file` take the device. PEFT asks for that even to load a model on the CPU."""
    usual = module.safe_open

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if not str(device).startswith(NAME):
            return usual(filename, framework, device, **options)
        return _Moving(usual(filename, framework, "cpu", **options), device)

    module.safe_open = safe_open


class _Moving:
    """An open file whose tensors come by way of the CPU."""

    def __init__(self, file: Any, device: Any) -> None:
        self._file, self._device = file, device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._file.__exit__(*details)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._file.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}
