"""Makes room for the device in libraries that have a fixed list of devices."""

import functools
import os
from typing import Any, Self

import torch

from outboard.torch._device.module import is_bf16_supported
from outboard.torch._imports import after_import
from outboard.torch._tensors.tensor import NAME


def install() -> None:
    # With this on, transformers looks for a device's compiled kernels whenever a model is loaded or
    # changes its mode, and refuses a device that it does not know.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    after_import("safetensors.torch", _teach_safetensors)
    after_import("transformers.training_args", _teach_trainer)
    after_import("transformers.pipelines.base", _teach_pipeline)


def _teach_trainer(module: Any) -> None:
    """Accelerate moves `Trainer`'s model to the device, so the batches must go there too."""
    usual = module.TrainingArguments.device.fget

    def device(arguments: Any) -> torch.device:
        own, state = usual(arguments), arguments.distributed_state
        return state.device if state and state.device.type == NAME else own

    module.TrainingArguments.device = property(device)
    module.is_torch_bf16_gpu_available = is_bf16_supported


def _teach_pipeline(module: Any) -> None:
    """Leave a model on the device. Unless a pipeline is given a device, it would take the CPU."""
    usual = module.Pipeline.__init__

    @functools.wraps(usual)
    def __init__(pipeline: Any, model: Any, *args: Any, **options: Any) -> None:
        is_placed = options.get("device") is not None or getattr(model, "hf_device_map", None)
        if model.device.type == NAME and not is_placed:
            options["device"] = model.device
        usual(pipeline, model, *args, **options)

    module.Pipeline.__init__ = __init__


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
