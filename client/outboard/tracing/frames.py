"""Records which of the user's own functions run during a trace."""

import contextlib
import functools
import gc
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, TypeVar

_OURS = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}{os.sep}"

_Function = TypeVar("_Function", bound=Callable[..., Any])
_counted_as_users: dict[int, CodeType] = {}  # by id, since hashing a code object is slow


class UserCode:
    """All that is not Python's, ours or installed. The function's own package may be installed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._package = _package_of(str(getattr(function, "__module__", "")))

    def includes(self, module_globals: Mapping[str, Any]) -> bool:
        name, file = module_globals.get("__name__"), module_globals.get("__file__")
        return _is_users(str(name), str(file or ""), self._package)

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[FrameType, None]]:
        """Gives the frames in the order of their calls. A frame that is kept keeps its locals."""
        frames: dict[FrameType, None] = {}

        def on_event(frame: FrameType, event: str, _: Any) -> None:
            if event == "call" and self._runs_in(frame):
                frames[frame] = None

        profiler: Any = sys.getprofile()
        sys.setprofile(on_event)
        try:
            yield frames
        finally:
            if hasattr(profiler, "enable"):  # cProfile's, which sys.setprofile cannot put back
                profiler.enable()
            else:
                sys.setprofile(profiler if callable(profiler) else None)

    def _runs_in(self, frame: FrameType) -> bool:
        if self.includes(frame.f_globals):  # the body of a class or a module has a frame too
            return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
        return id(frame.f_code) in _counted_as_users


def counts_as_user_code(function: _Function) -> _Function:
    """Marks a function of ours that reads what users change, such as a list of layers."""
    _counted_as_users[id(function.__code__)] = function.__code__
    return function


def cells_of(frame: FrameType) -> tuple[dict[str, CellType], list[CellType]]:
    """Of a call that has returned: its closure by name, and the cells that it made itself.

    A frame has no attribute for either, but it shows both to the garbage collector.
    """
    code, parts = frame.f_code, gc.get_referents(frame)
    functions = (part for part in parts if type(part) is FunctionType and part.__code__ is code)
    closure = next((function.__closure__ for function in functions), None) or ()
    inherited = set(map(id, closure))
    made = [part for part in parts if type(part) is CellType and id(part) not in inherited]
    return dict(zip(code.co_freevars, closure, strict=False)), made


@functools.lru_cache(4096)
def _is_users(module: str, file: str, own_package: str) -> bool:
    if not file:  # a notebook, or a module that is built into Python
        return _package_of(module) not in sys.stdlib_module_names
    if file.startswith(_OURS):
        return False
    if {"site-packages", "dist-packages"}.intersection(Path(file).parts):
        return _package_of(module) == own_package
    return not file.startswith(_STANDARD_LIBRARY)


def _package_of(module: str) -> str:
    return module.partition(".")[0]
