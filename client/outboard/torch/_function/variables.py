"""The Python variables and random generators that a step uses. It must leave them as they are.

Which variables it may change is known only once it has run. So a step that has any runs by its
first recording just once, and the next recording watches them. That lets it create state lazily.
"""

import contextlib
import copy
import random
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from outboard._src.trace_cache.bytecode import Lookup
from outboard._src.trace_cache.enclosing import Findings
from outboard._src.tracing.guards import Guard
from outboard.torch._function.capture import cannot_follow
from outboard.torch._function.on_cpu import on_device

_IsCovered = Callable[[Any, Lookup], bool]


class Variables:
    def __init__(self) -> None:
        self._suspects: dict[Hashable, Guard] = {}  # by the identity of their places
        self._generators: dict[Any, str] = {}  # with the names by which the step knows them

    @contextlib.contextmanager
    def checking(self) -> Iterator[Callable[[Findings, _IsCovered], tuple[list[Guard], bool]]]:
        """Record within this block, and then call what it yields.

        That returns the guards, and whether the step is known to have changed nothing.
        """
        for guard in self._suspects.values():
            guard.renew()
        states = {x: _state_of(x) for x in (*_GLOBAL, *self._generators)}

        def check(found: Findings, is_covered: _IsCovered) -> tuple[list[Guard], bool]:
            is_settled = self._check_generators(found, states)
            guards = []
            for identity, (owner, lookup, guard, is_written) in found.reads.items():
                if is_covered(owner, lookup) or on_device(owner) is not None:
                    continue
                guards.append(guard)
                if is_written and identity not in self._suspects:
                    self._suspects[identity], is_settled = copy.copy(guard), False
                elif is_written and not self._suspects[identity].holds():
                    raise cannot_follow(
                        f"both change and use `{guard.name}`, since its Python code runs only "
                        "once; pass that as an argument, or keep it in a tensor and write in place"
                    )
            return guards, is_settled

        yield check

    def _check_generators(self, found: Findings, states: dict[Any, Any]) -> bool:
        for name, used in found.called:
            if isinstance(used, Iterator):
                raise cannot_follow(f"advance the iterator `{name}`; pass its items as arguments")
            if isinstance(owner := getattr(used, "__self__", used), _GENERATORS):
                self._generators.setdefault(owner, f"`{name}`")
        for generator, state in states.items():
            if _state_of(generator) != state:
                raise cannot_follow(
                    f"draw from {self._generators.get(generator) or _GLOBAL[generator]}, since "
                    "each call would get the same numbers; draw with PyTorch on the device, or "
                    "pass the numbers as an argument"
                )
        return self._generators.keys() <= states.keys()


_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_GLOBAL: dict[Any, str] = {
    random.random.__self__: "Python's `random`",  # type: ignore[attr-defined]
    np.random.rand.__self__: "`numpy.random`",  # type: ignore[attr-defined]
}


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return object() if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.Generator):
        return _comparable(generator.bit_generator.state)
    return _comparable(generator.get_state(legacy=False))


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return list(map(_comparable, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state
