"""Importing this registers the PyTorch device "outboard"."""

from outboard.torch._device import registration
from outboard.torch._device.module import synchronize
from outboard.torch._lazy.box import use

__all__ = ["synchronize", "use"]

registration.register()
