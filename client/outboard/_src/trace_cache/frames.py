"""Records which of the user's functions run during a trace, and what their variables held."""

import contextlib
import gc
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from outboard._src.tensor import TracedTensor
from outboard._src.trace_cache import bytecode
from outboard._src.trace_cache.bytecode import Scope, Use
from outboard._src.trace_cache.user_code import UserCode

_MAX_CALLS = 1000  # Only so many of a function's calls are inspected, since that is slow.


@dataclass
class Executed:
    """A function that ran."""

    code: CodeType
    module_globals: dict[str, Any]
    calls: int = 0

    @property
    def has_unseen_calls(self) -> bool:
        return self.calls >= _MAX_CALLS


@dataclass
class Binding:
    """A value that a variable held, or the cell of a closure's variable."""

    value: Any
    uses: dict[Use, None] = field(default_factory=dict)  # a set in a repeatable order
    is_new_cell: bool = False


class Recording:
    """The functions and values of one trace. It soon lets go of what the traced code drops."""

    def __init__(self, user_code: UserCode) -> None:
        self.functions: dict[int, Executed] = {}  # The keys are ids, since hashing code is slow.
        self.bindings: dict[int, Binding] = {}
        self.of_temporaries: dict[Use, None] = {}  # the uses of values and cells that are gone
        self._user_code = user_code
        self._ignored: dict[int, CodeType] = {}
        self._frames: dict[FrameType, None] = {}
        self._room = 0

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        ignored = self._ignored

        def on_event(frame: FrameType, event: str, _: Any) -> None:
            if event == "call" and id(frame.f_code) not in ignored:
                self._enter(frame)

        profiler: Any = sys.getprofile()
        sys.setprofile(on_event)
        try:
            yield
        finally:
            if hasattr(profiler, "enable"):  # sys.setprofile cannot put cProfile's back.
                profiler.enable()
            else:
                sys.setprofile(profiler if callable(profiler) else None)
        self._read_frames(list(self._frames))
        while self._drop_temporaries():  # Dropping one may free another.
            pass

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        if not self._user_code.runs_in(frame):
            self._ignored[id(code)] = code
            return
        executed = self.functions.setdefault(id(code), Executed(code, frame.f_globals))
        executed.calls += 1
        if executed.has_unseen_calls:
            self._ignored[id(code)] = code
        if len(self._frames) > self._room:
            self._read_frames([frame for frame in self._frames if _function_of(frame)])
            self._drop_temporaries()
            # Those two calls go through all that is kept, so they must get rarer as it grows.
            self._room = 2 * len(self._frames) + len(self.bindings) // 32
        self._frames[frame] = None

    def _read_frames(self, frames: Iterable[FrameType]) -> None:
        for frame in frames:
            del self._frames[frame]
            function, variables = _function_of(frame), frame.f_locals
            closure = closure_of(function) if function else {}
            for use in bytecode.uses_in(frame.f_code):
                if use.scope is Scope.CLOSURE and use.variable in closure:
                    self._hold(closure[use.variable]).uses[use] = None
                if use.scope not in (Scope.GLOBAL, Scope.MODULE) and use.variable in variables:
                    self._hold_value(variables[use.variable], use)
            inherited = set(map(id, closure.values()))
            for part in gc.get_referents(frame):
                if type(part) is CellType and id(part) not in inherited:
                    self._hold(part).is_new_cell = True

    def _hold_value(self, value: Any, use: Use) -> None:
        if type(value) not in (TracedTensor, int, float, str, CellType):
            self._hold(value).uses[use] = None

    def _hold(self, value: Any) -> Binding:
        return self.bindings.get(id(value)) or self.bindings.setdefault(id(value), Binding(value))

    def _drop_temporaries(self) -> bool:
        """Drop the values that nothing else refers to. Lists rule out weak references for this."""
        alone = _references(Binding(object()))
        gone = [key for key, binding in self.bindings.items() if _references(binding) == alone]
        for key in gone:
            self.of_temporaries |= self.bindings.pop(key).uses
        return bool(gone)


def closure_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _function_of(frame: FrameType) -> FunctionType | None:
    """Return an ended frame's function, which only the garbage collector's interface shows."""
    for part in gc.get_referents(frame):
        if type(part) is FunctionType and part.__code__ is frame.f_code:
            return part
    return None


def _references(binding: Binding) -> int:
    return sys.getrefcount(binding.value)
