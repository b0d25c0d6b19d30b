"""The operators that we write ourselves. PyTorch decomposes all others into these.

Each module registers its operators when it is imported, and `lowering.py` says how.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
