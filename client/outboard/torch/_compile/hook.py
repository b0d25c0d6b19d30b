"""Waits for the program to import Dynamo, which takes seconds, and then registers the back end."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_DYNAMO = "torch._dynamo"


def install() -> None:
    if _DYNAMO in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())


def _register() -> None:
    importlib.import_module("outboard.torch._compile.backend").register()


class _Finder:
    is_searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _DYNAMO or self.is_searching:
            return None
        self.is_searching = True  # The search below asks this finder too.
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register()

        spec.loader.exec_module = execute_and_register
        return spec
