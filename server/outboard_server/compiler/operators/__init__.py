"""The operators, in one folder for each domain. Each is a short function over primitives."""

import importlib
import pkgutil

from outboard_server.compiler.operators.registry import all_operators, find_operator

__all__ = ["all_operators", "find_operator"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
