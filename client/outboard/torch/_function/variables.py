"""The Python variables and random generators that a step uses. It must leave them as they are.

Which variables it may change is known only once it has run. So a step that has any runs by its
first recording just once, and the next recording watches them. That lets it create state lazily.
"""

import contextlib
import copy
import random
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from outboard._src.trace_cache.bytecode import Lookup
from outboard._src.trace_cache.enclosing import Findings
from outboard._src.tracing.guards import Guard
from outboard.torch._function import sources
from outboard.torch._function.capture import cannot_follow
from outboard.torch._function.on_cpu import on_device
from outboard.torch._function.sources import GLOBAL_GENERATORS
from outboard.torch._lazy import lines
from outboard.torch._tensors.tensor import attributes_of

_IsCovered = Callable[[Any, Lookup], bool]


class Variables:
    def __init__(self) -> None:
        self._suspects: dict[Hashable, Guard] = {}  # by the identity of their places
        self._generators: dict[Any, str] = {}  # with the names by which the step knows them

    @contextlib.contextmanager
    def checking(self) -> Iterator[Callable[..., tuple[list[Guard], bool]]]:
        """Record within this block, and then call what it yields.

        That returns the guards, and whether the step is known to have changed nothing.
        """
        for guard in self._suspects.values():
            guard.renew()
        states = {x: _state_of(x) for x in (*GLOBAL_GENERATORS, *self._generators)}

        def check(
            found: Findings, is_covered: _IsCovered, drawn: set[Any]
        ) -> tuple[list[Guard], bool]:
            is_settled = self._check_generators(found, states, drawn)
            guards = []
            for identity, (owner, lookup, guard, is_written) in found.reads.items():
                if is_covered(owner, lookup) or _is_of_pytorch(owner, lookup):
                    continue
                guards.append(guard)
                if is_written and identity not in self._suspects:
                    self._suspects[identity], is_settled = copy.copy(guard), False
                elif is_written and not self._suspects[identity].holds():
                    raise cannot_follow(
                        f"both change and use `{guard.name}`, since its Python code runs only "
                        "once; pass that as an argument, or keep it in a tensor and write in place"
                    )
            _warn_of_counters(found)
            return guards, is_settled

        yield check

    def _check_generators(self, found: Findings, states: dict[Any, Any], drawn: set[Any]) -> bool:
        for name, used in found.called:
            sources.require_repeatable(name, used)
            if isinstance(owner := getattr(used, "__self__", used), _GENERATORS):
                self._generators.setdefault(owner, f"`{name}`")
        # Other threads may draw from a global generator that the step does not call.
        suspects = {x: f"`{GLOBAL_GENERATORS[x].__name__}`" for x in drawn} | self._generators
        for generator, name in suspects.items():
            if generator in states and _state_of(generator) != states[generator]:
                raise sources.cannot_draw(name)
        return self._generators.keys() <= states.keys()


_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def _warn_of_counters(found: Findings) -> None:
    """A count that the step never uses does it no harm, but the loop around it may rely on that."""
    for identity, (name, value) in found.writes.items():
        is_unused = identity in found.updates and identity not in found.reads
        if is_unused and type(value) in (int, float):
            warnings.warn(
                f"at {lines.current()}: `{name}` counts only while the step is recorded, and not "
                "at each call; count outside the step, or in a tensor",
                RuntimeWarning,
                stacklevel=1,
            )


def _is_of_pytorch(owner: Any, lookup: Lookup) -> bool:
    """Whether this looks up one of a tensor's own properties, which the recording follows."""
    return on_device(owner) is not None and lookup.key not in attributes_of(owner)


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
