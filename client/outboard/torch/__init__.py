"""Importing this registers the PyTorch device "outboard"."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "outboard.torch needs PyTorch, for which a CPU-only build is enough: install Outboard "
        "with its 'torch' extra",
        name="torch",
    )

from outboard.torch import _compile, data
from outboard.torch._device import registration
from outboard.torch._device.module import synchronize
from outboard.torch._function import counters
from outboard.torch._function.function import Function, function
from outboard.torch._persist.foreign import blob
from outboard.torch._persist.keeping import Persisted, persist
from outboard.torch._persist.using import use

__all__ = ["Function", "Persisted", "blob", "data", "function", "persist", "synchronize", "use"]

registration.register()
_compile.install()
counters.install()
