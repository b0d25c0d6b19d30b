"""The graphs that one Python function has been traced into."""

import copy
import itertools
import numbers
import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from outboard._src import modes
from outboard._src.eager.tensor import EagerTensor
from outboard._src.tensor import Tensor, name_in
from outboard._src.trace_cache import enclosing
from outboard._src.trace_cache.calls import STATIC, Call
from outboard._src.tracing import trees
from outboard._src.tracing.guards import Guard
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.session import Held
from outboard_protocol.errors import (
    BlobNotFoundError,
    Error,
    GraphNotFoundError,
    StaleGraphError,
    TracingError,
)
from outboard_protocol.graph import EncodedGraph

_MAX_TRACES = 256
_MAX_VARIANTS = 8  # traces of one signature, so that a flag can go back and forth at no cost
_MANY_RETRACES = 50
_MAX_ATTEMPTS = 8  # each needs another client to change a blob's shape between trace and run


@dataclass
class Traced:
    """A function's graph for one signature and one state of its enclosing scope."""

    graph: EncodedGraph
    handle: str
    enclosed: list[EagerTensor]
    needs_exact_shapes: bool
    structure: trees.Structure
    leaves: list[Any]  # of the result; `Tensor`, the class, marks an output of the graph
    guards: list[Guard]
    blobs_behind: frozenset[str]  # that its results are computed from

    @property
    def captured(self) -> list[Held]:
        """The enclosed tensors' present values, which follow the arguments among the inputs."""
        return [tensor._held for tensor in self.enclosed]

    def broken_guard(self) -> Guard | None:
        for guard in self.guards:
            if not guard.holds():
                return guard
        return None

    def result(self, outputs: Iterable[Any]) -> Any:
        arrays = iter(outputs)
        leaves = [next(arrays) if leaf is Tensor else leaf for leaf in self.leaves]
        return trees.unflatten(self.structure, iter(leaves))


class TraceCache:
    def __init__(self, remote: RemoteWorkspace, body: Callable[..., Any], tf32: bool) -> None:
        self.remote = remote
        self.body = body
        self._tf32 = tf32
        self._traces: OrderedDict[Hashable, tuple[Traced, ...]] = OrderedDict()  # last used first
        self._retraces: Counter[str] = Counter()  # by the name of the guard that broke
        self._tracing = threading.RLock()

    def sharing_with(self, body: Callable[..., Any]) -> "TraceCache":
        """The same traces, with the missing ones to be made of another body."""
        other = copy.copy(self)
        other.body = body
        return other

    def find(self, call: Call) -> Traced | None:
        """A trace for these arguments, and for the enclosing scope as it is now."""
        variants = self._traces.get(call.signature, ())
        for traced in variants:
            if traced.broken_guard() is None:
                if traced is not variants[0]:
                    self._put_first(call, traced)
                return traced
        return None

    def get(self, call: Call) -> Traced:
        if traced := self.find(call):
            return traced
        with self._tracing:
            if not (traced := self.find(call)):
                self._note_retrace(call)
                self._put_first(call, traced := self._trace(call))
            return traced

    def _put_first(self, call: Call, traced: Traced) -> None:
        with self._tracing:
            others = [
                other  # the rest would only keep old arrays and eager tensors in memory
                for other in self._traces.get(call.signature, ())
                if other is not traced and all(guard.may_hold_again() for guard in other.guards)
            ]
            self._traces[call.signature] = (traced, *others[: _MAX_VARIANTS - 1])
            while sum(map(len, self._traces.values())) > _MAX_TRACES:
                self._traces.popitem(last=False)

    def _note_retrace(self, call: Call) -> None:
        variants = self._traces.get(call.signature)
        if guard := variants[0].broken_guard() if variants else None:
            self._retraces[guard.name] += 1
            if self._retraces[guard.name] == _MANY_RETRACES:
                warnings.warn(
                    f"at {user_line()}: {getattr(self.body, '__name__', 'a function')} has been "
                    f"traced again {_MANY_RETRACES} times because `{guard.name}` keeps changing. "
                    "That is slow: pass it as an argument, as a float or an array",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _trace(self, call: Call) -> Traced:
        trace = Trace(self.remote)
        with trace.active(), modes.changed(tracks_gradients=True):
            with enclosing.guarded(self.body) as guards:
                result = call.record(self.body, trace)
            leaves, structure = trees.flatten(result)
            is_output = [_is_output(leaf) for leaf in leaves]
            outputs = [name_in(trace, leaf) for leaf in itertools.compress(leaves, is_output)]
        guards += trace.guards
        blobs = trace.blobs_behind(outputs)
        graph = trace.finish(outputs, self._tf32)
        marked = [
            Tensor if output else copy.deepcopy(leaf)
            for leaf, output in zip(leaves, is_output, strict=True)
        ]
        handle, enclosed = self.remote.register(graph), list(trace.captured)
        return Traced(
            graph, handle, enclosed, trace.has_read_shapes, structure, marked, guards, blobs
        )

    def recover(self, call: Call, traced: Traced, error: Error, attempts: int) -> bool:
        """Deal with a failure that only means "send it again", and say whether this was one."""
        if attempts < _MAX_ATTEMPTS and isinstance(error, GraphNotFoundError):
            self.remote.register(traced.graph)
            return True
        # A new trace may do without a missing blob, or make it again as an optimizer does.
        if attempts < _MAX_ATTEMPTS and isinstance(error, StaleGraphError | BlobNotFoundError):
            with self._tracing:
                self._traces.pop(call.signature, None)
            return True
        return False


def _is_output(result: Any) -> bool:
    if isinstance(result, Tensor | np.ndarray):
        return True
    if isinstance(result, (*STATIC, numbers.Number, np.generic)) or trees.is_numbers(result):
        return False
    raise TracingError(  # it could hide traced tensors, which no call would fill in
        f"a function cannot give a {type(result).__name__}; use tuples, lists and dicts"
    )
