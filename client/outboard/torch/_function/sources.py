"""Sources that give something else at each call, and from which a step therefore cannot take."""

import functools
import io
import multiprocessing.queues
import queue
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from outboard.torch._function.capture import Capture, cannot_follow

GLOBAL_GENERATORS: dict[Any, Any] = {
    random.random.__self__: random,  # type: ignore[attr-defined]
    np.random.rand.__self__: np.random,  # type: ignore[attr-defined]
}
_QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)
# The step's thread has the device to itself, so a wait for one that needs it would never end.
_WAITS = ((threading.Thread, "join"), (Future, "result"), (queue.Queue, "get"))


def install(capture: Capture) -> None:
    """Watch the calls of the step's own thread. Others may draw and wait as they like."""

    def draw(generator: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        capture.drawn.add(generator)
        return function(*args, **kwargs)

    for generator, module in GLOBAL_GENERATORS.items():
        for name in module.__all__:
            if getattr(getattr(module, name), "__self__", None) is generator:
                capture.wrap(module, name, functools.partial(draw, generator))
    capture.wrap(np.random, "default_rng", _seeded_only)
    for kind, name in _WAITS:
        capture.wrap(kind, name, _refuse_to_wait)


def require_repeatable(name: str, called: Any) -> None:
    """Raise if this is a source, given that the step calls it or its methods."""
    if isinstance(called, io.IOBase):
        raise cannot_follow(f"read or write the file `{name}`; do that outside the step")
    if isinstance(called, Iterator):
        raise cannot_follow(f"advance the iterator `{name}`; pass its items as arguments")
    if isinstance(called, _QUEUES):
        raise cannot_follow(f"use the queue `{name}`; pass its items as arguments or results")


def cannot_draw(generator: str) -> Exception:
    return cannot_follow(
        f"draw from {generator}, since each call would get the same numbers; draw with PyTorch on "
        "the device, or pass the numbers as an argument"
    )


def _seeded_only(make: Callable[..., Any], seed: Any = None) -> Any:
    if seed is None:
        raise cannot_draw("a new generator of NumPy's")
    return make(seed)


def _refuse_to_wait(*_: Any, **__: Any) -> None:
    raise cannot_follow("wait for a thread or a queue; pass what that gives as an argument")
