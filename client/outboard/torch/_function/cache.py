"""The recordings of one function."""

import contextlib
import warnings
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from typing import Any

from outboard.torch._function import counters, trees
from outboard.torch._function.calls import Call, Key
from outboard.torch._function.capture import is_wrong_guess
from outboard.torch._function.recorder import History, Recorder
from outboard.torch._function.recording import Recording
from outboard.torch._lazy import lines, record
from outboard_protocol.errors import Error, InvalidArgumentError

_MAX_KEYS = 512
_MAX_VARIANTS = 8  # One key keeps several, so that a flag or a branch can go back and forth.
_MANY_RECORDINGS = 20

Match = tuple[Recording, list[Any]]  # a recording, and a call's inputs for it


class Recordings:
    """Whoever uses this holds the record's lock."""

    def __init__(self) -> None:
        self._variants: OrderedDict[Key, list[Recording]] = OrderedDict()  # the latest first
        self._history = History()
        self._causes: Counter[str] = Counter()

    def run(self, body: Callable[..., Any], call: Call) -> tuple[Any, Recording]:
        """Make a call, and return its result and the recording that has served it."""
        refused: list[Recording] = []
        while match := self.find(call, refused):
            recording, is_alone = match[0], not record.main.instructions
            try:
                return recording.run(call, match[1]), recording
            except Error as error:
                # After a wrong guess, a run may fail before it comes to the check.
                is_suspect = is_alone and isinstance(error, InvalidArgumentError)
                if not (recording.has_guessed and (is_suspect or is_wrong_guess(error))):
                    raise
                refused.append(recording)
        recording, inputs = self.record(body, call)
        return recording.run(call, inputs, is_first=True), recording

    def find(self, call: Call, refused: Collection[Recording] = ()) -> Match | None:
        for optimizer in self._history.optimizers:
            counters.to_device(optimizer)
        variants = self._variants.get(call.key, [])
        for recording in variants:
            if recording in refused or recording.broken_guard():
                continue
            if (inputs := recording.inputs_for(call)) is not None:
                variants.remove(recording)
                variants.insert(0, recording)
                self._variants.move_to_end(call.key)
                return recording, inputs
        return None

    def record(self, body: Callable[..., Any], call: Call) -> Match:
        earlier = self._variants.get(call.key, [])
        self._note_cause(body, _cause(earlier[0], call) if earlier else "")
        recording, inputs = Recorder(body, call, self._history).record()
        if recording.is_reusable:
            self._keep(call, recording, earlier)
        return recording, inputs

    def _keep(self, call: Call, recording: Recording, earlier: list[Recording]) -> None:
        # A recording that cannot apply again would only keep old tensors on the server.
        others = [x for x in earlier if all(guard.may_hold_again() for guard in x.guards)]
        self._variants[call.key] = [recording, *others[: _MAX_VARIANTS - 1]]
        if len(self._variants) > _MAX_KEYS:
            self._variants.popitem(last=False)
        for leaf, description in zip(call.leaves, call.key.leaves, strict=True):
            if isinstance(description, trees.Identity):
                try:
                    weakref.finalize(leaf, _forget, weakref.ref(self), call.key).atexit = False
                except TypeError:
                    recording.kept.append(leaf)

    def _note_cause(self, body: Callable[..., Any], cause: str) -> None:
        self._causes[cause] += 1
        if self._causes[cause] == _MANY_RECORDINGS:
            warnings.warn(
                f"at {lines.current()}: {getattr(body, '__name__', 'a step')} has been recorded "
                f"{_MANY_RECORDINGS} times because {cause or _NEW_ARGUMENTS} keeps changing. That "
                "is slow: pass what changes as a float or a tensor, and pad to a few shapes",
                RuntimeWarning,
                stacklevel=1,
            )


_NEW_ARGUMENTS = "an argument's shape, or an argument that is no tensor or float,"


def _cause(recording: Recording, call: Call) -> str:
    """Return why a recording has not served a call."""
    if guard := recording.broken_guard():
        return f"`{guard.name}`"
    if recording.inputs_for(call) is None:
        return "a number that the step needs as a plain one, or a value that it rebinds,"
    return "a tensor that the step reads as a plain value"


def _forget(reference: weakref.ref[Recordings], key: Key) -> None:
    with contextlib.suppress(KeyError):
        if recordings := reference():
            del recordings._variants[key]
