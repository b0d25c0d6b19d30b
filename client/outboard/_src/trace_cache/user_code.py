"""Tells the user's own code from Python's, ours and that of installed libraries."""

import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, TypeVar

from outboard._src.tracing.source import OUR_FOLDERS

_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}{os.sep}"
# The functions of these packages take a `Length` wherever they take an int.
_TAKE_LENGTHS = frozenset({
    "abc", "builtins", "collections", "dataclasses", "enum", "functools", "itertools", "math",
    "ml_dtypes", "numpy", "operator", "outboard", "outboard_protocol", "types", "typing",
})  # fmt: skip

_Function = TypeVar("_Function", bound=Callable[..., Any])
_counted_as_users: dict[int, CodeType] = {}  # The keys are ids, since hashing code is slow.


class UserCode:
    """Recognises the user's code. The traced function's package counts even if it is installed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._package = _package_of(str(getattr(function, "__module__", "")))

    def includes(self, module_globals: Mapping[str, Any]) -> bool:
        name, file = module_globals.get("__name__"), module_globals.get("__file__")
        return _is_users(str(name), str(file or ""), self._package)

    def runs_in(self, frame: FrameType) -> bool:
        if self.includes(frame.f_globals):  # The flag leaves out class and module bodies.
            return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
        return id(frame.f_code) in _counted_as_users

    def is_foreign(self, value: Any) -> bool:
        """Whether this function, class or instance is from a library that may need true ints."""
        while isinstance(value, functools.partial):
            value = value.func
        defined = value if inspect.isclass(value) or inspect.isroutine(value) else type(value)
        origins = getattr(defined, "__mro__", [defined])
        return any(self._is_foreign_module(str(getattr(x, "__module__", ""))) for x in origins)

    def _is_foreign_module(self, name: str) -> bool:
        if _package_of(name).lstrip("_") in _TAKE_LENGTHS:
            return name.startswith("numpy.random")  # Its generators have a state, too.
        return name in sys.modules and not self.includes(vars(sys.modules[name]))


def counts_as_user_code(function: _Function) -> _Function:
    """Mark a function of ours that reads what users change, such as a list of layers."""
    _counted_as_users[id(function.__code__)] = function.__code__
    return function


@functools.lru_cache(4096)
def _is_users(module: str, file: str, own_package: str) -> bool:
    if not file:  # This is a notebook, a module that is built into Python, or generated code.
        is_generated = module.startswith("namedtuple_")
        return not (is_generated or _package_of(module) in sys.stdlib_module_names)
    if module == "configparser":  # It is Python's, but it reads only the user's settings.
        return True
    if file.startswith(OUR_FOLDERS):
        return False
    if {"site-packages", "dist-packages"}.intersection(Path(file).parts):
        return _package_of(module) == own_package
    return not file.startswith(_STANDARD_LIBRARY)


def _package_of(module: str) -> str:
    return module.partition(".")[0]
