"""The instructions that a step makes while it is recorded. They are kept, and never sent."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils._python_dispatch import _disable_current_modes

from outboard.torch._lazy import lines, record, sending
from outboard.torch._lazy.fragments import Instruction, Operand, fuse
from outboard.torch._lazy.record import node
from outboard.torch._lazy.values import Storage, Value
from outboard_protocol.errors import Error, TracingError

_WRONG_GUESS = "the step was recorded for another value of the tensor that it reads here"

# A formula computes a number on this machine, from the inputs of a call.
Formula = Callable[[Sequence[Any]], Any]

_ABSENT = object()


def cannot_follow(what: str, line: object = None) -> TracingError:
    return TracingError(f"at {line or lines.current()}: a recorded step cannot {what}")


def is_wrong_guess(error: Error) -> bool:
    """Whether a check of `Capture.expect` has failed. The server tells those by their messages."""
    return _WRONG_GUESS in str(error)


class Capture(record.Record):
    """A step's instructions, and what they assume. Only the thread that makes it takes part."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Any] = []  # the tensors and numbers that each call gives anew
        self.placeholders: dict[Value, Callable[[], Operand]] = {}  # Each gives its input's value.
        self.before: dict[Storage, Value] = {}  # the storages that were there, and what they had
        self.made: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.numbers: weakref.WeakSet[Any] = weakref.WeakSet()  # the symbols that it has made
        self.symbols: dict[Hashable, Any] = {}  # Equal arithmetic on numbers is recorded once.
        self.conditions: dict[Formula, tuple[Any, lines.Line]] = {}  # Each must give that again.
        self.has_guessed = False
        self.drawn: set[Any] = set()  # the global generators of Python and NumPy that it has called
        self._is_printing = False
        self._printed: set[str] = set()
        self._thread: int | None = None
        self._patches = contextlib.ExitStack()

    @property
    def is_active(self) -> bool:
        return self._thread == threading.get_ident()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Record here within the block. After it, the storages have their earlier values again."""
        self._thread = threading.get_ident()
        try:
            with record.nested(self), self._patches:
                yield
        finally:
            self._thread = None
            for storage, value in self.before.items():
                storage.value = value

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """Use the device as usual within the block."""
        thread, self._thread = self._thread, None
        try:
            with record.nested(record.main), _disable_current_modes():
                yield
                if record.main.instructions:  # The step may replace what these have written.
                    sending.send()
        finally:
            self._thread = thread

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        """Change an attribute of a class or a module while the capture is active."""
        if (original := vars(owner).get(name, _ABSENT)) is _ABSENT:
            self._patches.callback(delattr, owner, name)
        else:
            self._patches.callback(setattr, owner, name, original)
        setattr(owner, name, replacement)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have the step's calls of a function go to `wrapper`, which gets that function first."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            function = functools.partial(wrapper, original) if self.is_active else original
            return function(*args, **kwargs)

        self.replace(owner, name, call)

    def at_end(self, action: Callable[[], object]) -> None:
        self._patches.callback(action)

    def printing(self, show: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
        """Call a function that makes text for people. The step does not depend on what it reads."""
        before, self._is_printing = self._is_printing, True
        try:
            self._printed.add(text := show(*args, **kwargs))
            return text
        finally:
            self._is_printing = before

    def is_printed(self, x: Any) -> bool:
        """Whether this is text with something in it that `printing` has made."""
        return isinstance(x, str) and any(text in x for text in self._printed)

    def contents(self, value: Value) -> np.ndarray:
        """Guess that a value is the same at each call, and have the server check that."""
        array = self.evaluate(value)
        if self._is_printing:
            return array
        if array.dtype.kind not in "biu":
            raise cannot_follow(
                "turn floats from a tensor into a plain number, list or array, as float, round and "
                "tolist do, since that would go stale; return them, or do arithmetic with .item()"
            )
        self.expect(node("onnx.Equal", value, Value(array) if array.ndim else array.item()))
        return array

    def expect(self, condition: Value) -> None:
        record.nodes("outboard.Check", 0, condition, message=_WRONG_GUESS)
        self.has_guessed = True

    def evaluate(self, value: Value) -> np.ndarray:
        """Return what a value is in the present call. This changes no storage."""
        with self.outside():
            return sending.send(self.recompute([value]))[0]

    def recompute(self, values: Sequence[Value]) -> list[Value]:
        """Add to the device's record what gives these values in the present call."""
        fragment, inputs = fuse("step", self.behind(values), values)
        given = [self.placeholders[x]() if x in self.placeholders else x for x in inputs]
        return record.add(fragment, given)

    def behind(self, values: Sequence[Value]) -> list[Instruction]:
        """Return the instructions on which the values depend."""
        needed, kept = set[Operand](values), []
        for instruction in reversed(self.instructions):
            if not needed.isdisjoint(instruction.results):
                needed.update(instruction.operands)
                kept.append(instruction)
        return kept[::-1]

    def assume(self, formula: Formula) -> Any:
        """Return what a formula gives now. The recording serves only calls that give the same."""
        result = formula(self.inputs)
        if not self._is_printing:
            self.conditions.setdefault(formula, (result, lines.current()))
        return result


def current() -> Capture | None:
    """Return the capture within which this thread runs, if there is one."""
    pending = record.current()
    return pending if isinstance(pending, Capture) and pending.is_active else None
