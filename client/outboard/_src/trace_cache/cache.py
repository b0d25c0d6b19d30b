"""The graphs that one Python function has been traced into."""

import copy
import functools
import itertools
import numbers
import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from outboard._src import modes
from outboard._src.eager.tensor import EagerTensor
from outboard._src.tensor import Tensor, name_in
from outboard._src.trace_cache import enclosing
from outboard._src.trace_cache.calls import STATIC, Call, TraceKey
from outboard._src.tracing import lengths, trees
from outboard._src.tracing.assumptions import Assumptions, History
from outboard._src.tracing.guards import Guard
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace
from outboard._src.transport import outcomes
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.remote_graph import MAX_ATTEMPTS, RemoteGraph, StepOptions
from outboard._src.transport.session import Held
from outboard_protocol.errors import BlobNotFoundError, Error, StaleGraphError, TracingError
from outboard_protocol.graph import EncodedGraph
from outboard_protocol.wire import TensorSpec

_Result = TypeVar("_Result")

_MAX_TRACES = 256
_MAX_BYTES = 128 << 20  # of a function's graphs with their constants
_MIN_KEYS = 4  # The traces for the latest few keys stay, however large they are.
_MAX_VARIANTS = 8  # One key keeps several traces, so that a flag can go back and forth at no cost.
_MAX_REFUSALS = 3  # A call tries only so many traces that were made for other lengths.
_MANY_RETRACES = 50


@dataclass(eq=False)
class Traced:
    """A function's graph for one state of its enclosing scope."""

    key: TraceKey  # It was traced for this one.
    encoded: EncodedGraph
    graph: RemoteGraph
    enclosed: list[EagerTensor]  # They follow the arguments among the graph's inputs.
    assumptions: Assumptions
    structure: trees.Structure
    leaves: list[Any]  # The result's leaves. The class `Tensor` stands for an output of the graph.
    guards: list[Guard]
    blob_specs: dict[str, TensorSpec]  # The blobs that it reads had these while it was traced.
    blobs_behind: frozenset[str]  # The results are computed from these blobs.
    # Like `blob_specs`, for the blobs that it reads from other workspaces.
    foreign_specs: dict[tuple[RemoteWorkspace, str], TensorSpec] = field(default_factory=dict)

    @functools.cached_property
    def nbytes(self) -> int:
        return len(self.encoded.serialized) + sum(x.nbytes for x in self.encoded.constants)

    @property
    def captured(self) -> list[Held]:
        """The present values of the enclosed tensors."""
        return [tensor._held for tensor in self.enclosed]

    def may_serve(self, key: TraceKey) -> bool:
        """Whether all that the client can check holds, for a key that has other lengths."""
        shapes = key.shapes
        is_admitted = all(condition(shapes) for condition in self.assumptions.conditions)
        return is_admitted and all(map(Guard.holds, self.guards))

    @outcomes.reporting
    def run(self, call: Call, options: StepOptions) -> Any:
        """Run the graph, and return the function's result with arrays in it."""
        return self.result(self.graph.run(call.inputs + self.captured, options))

    def result(self, outputs: Iterable[Any]) -> Any:
        arrays = iter(outputs)
        leaves = [next(arrays) if leaf is Tensor else leaf for leaf in self.leaves]
        return trees.unflatten(self.structure, iter(leaves))


class _Variants(OrderedDict[Hashable, tuple[Traced, ...]]):
    """Traces by key. A key's variants are in the order of their use, the latest first."""

    def put_first(self, key: Hashable, traced: Traced) -> None:
        # A variant that cannot hold again would only keep old arrays and tensors in memory.
        others = [
            other
            for other in self.get(key, ())
            if other is not traced and all(guard.may_hold_again() for guard in other.guards)
        ]
        self[key] = (traced, *others[: _MAX_VARIANTS - 1])
        self.move_to_end(key)
        while len(self) > _MIN_KEYS and self._is_overfull():
            self.popitem(last=False)

    def _is_overfull(self) -> bool:
        traces = [traced for variants in self.values() for traced in variants]
        return len(traces) > _MAX_TRACES or sum(x.nbytes for x in set(traces)) > _MAX_BYTES


class TraceCache:
    """Finds the trace for a call. One trace serves all the lengths that it assumes nothing against.

    The server checks the assumptions that the client cannot, and refuses a trace that fails them.
    A caller keeps a list of the traces that were `refused` for its call, and tries another.
    """

    def __init__(self, remote: RemoteWorkspace, body: Callable[..., Any], tf32: bool) -> None:
        self.remote = remote
        self.body = body
        self._tf32 = tf32
        self._traces = _Variants()  # by the keys that they have been chosen for
        self._candidates = _Variants()  # by those keys without their lengths
        self._history = History()
        self._retraces: Counter[str] = Counter()  # by the name of the guard that broke
        self._tracing = threading.RLock()
        self._choosing = threading.RLock()  # It guards the two tables, and is held only briefly.

    def sharing_with(self, body: Callable[..., Any]) -> "TraceCache":
        """Return a cache of the same traces, which makes the missing ones from another body."""
        other = copy.copy(self)
        other.body = body
        return other

    def using(self, key: TraceKey, use: Callable[[Traced], _Result], runs: bool = True) -> _Result:
        """Call `use` with the key's trace, and with another if the server finds that stale.

        Unless `use` runs it, nothing checks its assumptions, so it must be made for these shapes.
        """
        refused: list[Traced] = []
        while True:
            traced = self.get(key, refused)
            if not runs and not self._is_made_for(traced, key):
                with self._tracing:
                    traced = self._add(key)
            try:
                return use(traced)
            except Error as error:
                refused.append(traced)
                if len(refused) >= MAX_ATTEMPTS or not self.recover(key, error):
                    raise

    def recover(self, key: TraceKey, error: Error) -> bool:
        """Return whether another trace may mend a failure. If so, forget the key's traces."""
        # A new trace may do without a missing blob, or make it again as an optimizer does.
        if is_stale := isinstance(error, StaleGraphError | BlobNotFoundError):
            with self._choosing:
                self._traces.pop(key, None)
        return is_stale

    def find(self, key: TraceKey, refused: Collection[Traced] = ()) -> Traced | None:
        """Return a trace for the key and for the enclosing scope as it is now, if there is one."""
        variants = self._traces.get(key, ())
        for traced in variants:
            if all(map(Guard.holds, traced.guards)):
                if traced is not variants[0]:
                    self._choose(key, traced)
                return traced
        if len(refused) >= _MAX_REFUSALS or any(x.assumptions.is_narrow for x in refused):
            return None
        for traced in self._candidates.get(key.without_lengths(), ()):
            if traced not in refused and traced.may_serve(key):
                self._choose(key, traced)
                return traced
        return None

    def get(self, key: TraceKey, refused: Collection[Traced] = ()) -> Traced:
        """Find or make a trace for the key."""
        if traced := self.find(key, refused):  # It must not wait for another thread's tracing.
            return traced
        with self._tracing:
            return self.find(key, refused) or self._add(key)

    def _is_made_for(self, traced: Traced, key: TraceKey) -> bool:
        """Whether it was traced for this very key, and for the blobs' specs as they are now."""
        specs, foreign = traced.blob_specs, traced.foreign_specs.items()
        return (
            traced.key == key
            and (not specs or self.remote.blobs(list(specs)) == specs)
            and all(remote.blobs([blob]) == {blob: spec} for (remote, blob), spec in foreign)
        )

    def _choose(self, key: TraceKey, traced: Traced) -> None:
        with self._choosing:
            self._traces.put_first(key, traced)
            self._candidates.put_first(key.without_lengths(), traced)

    def _add(self, key: TraceKey) -> Traced:
        earlier = self._traces.get(key) or self._candidates.get(key.without_lengths(), ())
        if earlier:
            self._note_retrace(earlier[0])
        if not (traced := self._trace_with_lengths(key)):
            traced = self._trace(key, Assumptions(self._history, may_give_lengths=False))
            self._history.needs_ints = True  # Had the code been at fault, it would have raised.
        self._choose(key, traced)
        return traced

    def _trace_with_lengths(self, key: TraceKey) -> Traced | None:
        """Trace with a `Length` for each axis that varies, unless the code needs ints."""
        if self._history.needs_ints:
            return None
        assumptions = Assumptions(self._history)
        try:
            return self._trace(key, assumptions)
        except Exception:  # Code that no earlier trace has reached may take only a true int.
            if not assumptions.has_given_lengths:
                raise
            return None

    def _note_retrace(self, earlier: Traced) -> None:
        if guard := next(itertools.filterfalse(Guard.holds, earlier.guards), None):
            self._retraces[guard.name] += 1
            if self._retraces[guard.name] == _MANY_RETRACES:
                warnings.warn(
                    f"at {user_line()}: {getattr(self.body, '__name__', 'a function')} has been "
                    f"traced again {_MANY_RETRACES} times because `{guard.name}` keeps changing. "
                    "That is slow: pass it as an argument, as a float or an array",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _trace(self, key: TraceKey, assumptions: Assumptions) -> Traced:
        trace = Trace(self.remote, self.body, self._tf32)
        trace.assumptions = assumptions
        with trace.active(), modes.changed(tracks_gradients=True):
            try:
                guards, structure, leaves, outputs = self._record(key, trace)
            finally:
                has_stored_lengths = lengths.recall(trace)
            if has_stored_lengths:  # The code must run for each length, so as to store each.
                self._history.needs_ints = True
                trace.assume_all_inputs()
        encoded = trace.finish(outputs)
        graph = RemoteGraph(self.remote, lambda: encoded)
        graph.register()  # A graph that the server refuses must not enter the cache.
        return Traced(
            key=key,
            encoded=encoded,
            graph=graph,
            enclosed=list(trace.captured),
            assumptions=assumptions,
            structure=structure,
            leaves=leaves,
            guards=guards + trace.guards,
            blob_specs=trace.blob_specs(),
            blobs_behind=trace.blobs_behind(outputs),
            foreign_specs=trace.foreign_specs(),
        )

    def _record(
        self, key: TraceKey, trace: Trace
    ) -> tuple[list[Guard], trees.Structure, list[Any], list[str]]:
        """Run the code, and return its guards, its result in parts, and the graph's outputs."""
        with enclosing.guarded(self.body) as found:
            result = key.record(self.body, trace)
        if found.needs_ints and trace.assumptions.has_given_lengths:
            raise TypeError("the code needs ints for its lengths")
        self._history.needs_ints |= found.needs_ints
        leaves, structure = trees.flatten(result)
        is_output = [_is_output(leaf) for leaf in leaves]
        outputs = [name_in(trace, leaf) for leaf in itertools.compress(leaves, is_output)]
        leaves = [Tensor if is_output[k] else copy.deepcopy(x) for k, x in enumerate(leaves)]
        return found.guards, structure, leaves, outputs


def _is_output(result: Any) -> bool:
    if isinstance(result, Tensor | np.ndarray):
        return True
    if isinstance(result, (*STATIC, numbers.Number, np.generic)) or trees.is_numbers(result):
        return False
    raise TracingError(  # The object could hide traced tensors, which no call would fill in.
        f"a function cannot give a {type(result).__name__}; use tuples, lists and dicts"
    )
