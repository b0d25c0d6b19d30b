"""The rewrite stage, between gradients and planning: small rules that find a cheaper equivalent.

Each file here holds the rules of one topic, and is found by itself.
"""

import importlib
import pkgutil

from outboard_server.compiler.rewrites.registry import rewritten

__all__ = ["rewritten"]

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
