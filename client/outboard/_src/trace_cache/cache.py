"""The graphs that one Python function has been traced into."""

import copy
import itertools
import numbers
import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from outboard._src import modes
from outboard._src.eager.tensor import EagerTensor
from outboard._src.tensor import Tensor, name_in
from outboard._src.trace_cache import enclosing
from outboard._src.trace_cache.calls import STATIC, Call, TraceKey
from outboard._src.tracing import trees
from outboard._src.tracing.guards import Guard
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace
from outboard._src.transport import outcomes
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.remote_graph import MAX_ATTEMPTS, RemoteGraph, StepOptions
from outboard._src.transport.session import Held
from outboard_protocol.errors import BlobNotFoundError, Error, StaleGraphError, TracingError
from outboard_protocol.graph import EncodedGraph

_Result = TypeVar("_Result")

_MAX_TRACES = 256
_MAX_VARIANTS = 8  # One key keeps several traces, so that a flag can go back and forth at no cost.
_MANY_RETRACES = 50


@dataclass
class Traced:
    """A function's graph for one key and one state of its enclosing scope."""

    encoded: EncodedGraph
    graph: RemoteGraph
    enclosed: list[EagerTensor]  # They follow the arguments among the graph's inputs.
    needs_exact_shapes: bool
    structure: trees.Structure
    leaves: list[Any]  # The result's leaves. The class `Tensor` stands for an output of the graph.
    guards: list[Guard]
    blobs_behind: frozenset[str]  # The results are computed from these blobs.

    @property
    def captured(self) -> list[Held]:
        """The present values of the enclosed tensors."""
        return [tensor._held for tensor in self.enclosed]

    @outcomes.reporting
    def run(self, call: Call, options: StepOptions) -> Any:
        """Run the graph, and return the function's result with arrays in it."""
        return self.result(self.graph.run(call.inputs + self.captured, options))

    def result(self, outputs: Iterable[Any]) -> Any:
        arrays = iter(outputs)
        leaves = [next(arrays) if leaf is Tensor else leaf for leaf in self.leaves]
        return trees.unflatten(self.structure, iter(leaves))


class TraceCache:
    def __init__(self, remote: RemoteWorkspace, body: Callable[..., Any], tf32: bool) -> None:
        self.remote = remote
        self.body = body
        self._tf32 = tf32
        # A key's variants are in the order of their use, the latest first.
        self._traces: OrderedDict[TraceKey, tuple[Traced, ...]] = OrderedDict()
        self._retraces: Counter[str] = Counter()  # by the name of the guard that broke
        self._tracing = threading.RLock()

    def sharing_with(self, body: Callable[..., Any]) -> "TraceCache":
        """Return a cache of the same traces, which makes the missing ones from another body."""
        other = copy.copy(self)
        other.body = body
        return other

    def using(self, key: TraceKey, use: Callable[[Traced], _Result]) -> _Result:
        """Call `use` with the key's trace, and with a new one if the server finds that stale."""
        attempts = itertools.count(1)
        while True:
            traced = self.get(key)
            try:
                return use(traced)
            except Error as error:
                if next(attempts) >= MAX_ATTEMPTS or not self.recover(key, error):
                    raise

    def recover(self, key: TraceKey, error: Error) -> bool:
        """Return whether a new trace may mend a failure. If so, forget the key's traces."""
        # A new trace may do without a missing blob, or make it again as an optimizer does.
        if is_stale := isinstance(error, StaleGraphError | BlobNotFoundError):
            with self._tracing:
                self._traces.pop(key, None)
        return is_stale

    def find(self, key: TraceKey) -> Traced | None:
        """Return the key's trace for the enclosing scope as it is now, if there is one."""
        variants = self._traces.get(key, ())
        for traced in variants:
            if all(map(Guard.holds, traced.guards)):
                if traced is not variants[0]:
                    self._put_first(key, traced)
                return traced
        return None

    def get(self, key: TraceKey) -> Traced:
        """Find or make the key's trace."""
        if traced := self.find(key):  # A warm call must not wait for another thread's tracing.
            return traced
        with self._tracing:
            if not (traced := self.find(key)):
                self._note_retrace(key)
                self._put_first(key, traced := self._trace(key))
            return traced

    def _put_first(self, key: TraceKey, traced: Traced) -> None:
        with self._tracing:
            # A variant that cannot hold again would only keep old arrays and tensors in memory.
            others = [
                other
                for other in self._traces.get(key, ())
                if other is not traced and all(guard.may_hold_again() for guard in other.guards)
            ]
            self._traces[key] = (traced, *others[: _MAX_VARIANTS - 1])
            while sum(map(len, self._traces.values())) > _MAX_TRACES:
                self._traces.popitem(last=False)

    def _note_retrace(self, key: TraceKey) -> None:
        guards = variants[0].guards if (variants := self._traces.get(key)) else []
        if guard := next(itertools.filterfalse(Guard.holds, guards), None):
            self._retraces[guard.name] += 1
            if self._retraces[guard.name] == _MANY_RETRACES:
                warnings.warn(
                    f"at {user_line()}: {getattr(self.body, '__name__', 'a function')} has been "
                    f"traced again {_MANY_RETRACES} times because `{guard.name}` keeps changing. "
                    "That is slow: pass it as an argument, as a float or an array",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _trace(self, key: TraceKey) -> Traced:
        trace = Trace(self.remote, self.body, self._tf32)
        with trace.active(), modes.changed(tracks_gradients=True):
            with enclosing.guarded(self.body) as guards:
                result = key.record(self.body, trace)
            leaves, structure = trees.flatten(result)
            is_output = [_is_output(leaf) for leaf in leaves]
            outputs = [name_in(trace, leaf) for leaf in itertools.compress(leaves, is_output)]
        guards += trace.guards
        blobs = trace.blobs_behind(outputs)
        encoded = trace.finish(outputs)
        leaves = [Tensor if is_output[k] else copy.deepcopy(x) for k, x in enumerate(leaves)]
        graph = RemoteGraph(self.remote, lambda: encoded)
        graph.register()  # A graph that the server refuses must not enter the cache.
        enclosed, is_exact = list(trace.captured), trace.has_read_shapes
        return Traced(encoded, graph, enclosed, is_exact, structure, leaves, guards, blobs)


def _is_output(result: Any) -> bool:
    if isinstance(result, Tensor | np.ndarray):
        return True
    if isinstance(result, (*STATIC, numbers.Number, np.generic)) or trees.is_numbers(result):
        return False
    raise TracingError(  # The object could hide traced tensors, which no call would fill in.
        f"a function cannot give a {type(result).__name__}; use tuples, lists and dicts"
    )
