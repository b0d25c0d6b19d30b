"""The graphs that one Python function has been traced into."""

import copy
import itertools
import numbers
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from outboard import modes
from outboard.eager.tensor import EagerTensor
from outboard.errors import Error, GraphNotFoundError, StaleGraphError, TracingError
from outboard.graph import EncodedGraph
from outboard.tensor import Tensor, name_in
from outboard.tracing import trees
from outboard.tracing.calls import STATIC, Call
from outboard.tracing.trace import Trace
from outboard.transport.remote import RemoteWorkspace
from outboard.transport.session import Held

_MAX_TRACES = 256
_MAX_ATTEMPTS = 8  # each needs another client to change a blob's shape between trace and run


@dataclass
class Traced:
    """A function's graph for one signature."""

    graph: EncodedGraph
    handle: str
    enclosed: list[EagerTensor]
    needs_exact_shapes: bool
    structure: trees.Structure
    leaves: list[Any]  # of the result; `Tensor`, the class, marks an output of the graph

    @property
    def captured(self) -> list[Held]:
        """The enclosed tensors' present values, which follow the arguments among the inputs."""
        return [tensor._held for tensor in self.enclosed]

    def result(self, outputs: Iterable[Any]) -> Any:
        arrays = iter(outputs)
        leaves = [next(arrays) if leaf is Tensor else leaf for leaf in self.leaves]
        return trees.unflatten(self.structure, iter(leaves))


class TraceCache:
    def __init__(self, remote: RemoteWorkspace, body: Callable[..., Any], tf32: bool) -> None:
        self.remote = remote
        self.body = body
        self._tf32 = tf32
        self._traces: OrderedDict[Hashable, Traced] = OrderedDict()
        self._tracing = threading.RLock()

    def sharing_with(self, body: Callable[..., Any]) -> "TraceCache":
        """The same traces, with the missing ones to be made of another body."""
        other = copy.copy(self)
        other.body = body
        return other

    def has(self, call: Call) -> bool:
        return call.signature in self._traces

    def get(self, call: Call) -> Traced:
        signature = call.signature
        if traced := self._traces.get(signature):
            return traced
        with self._tracing:
            if signature not in self._traces:
                self._traces[signature] = self._trace(call)
                if len(self._traces) > _MAX_TRACES:
                    self._traces.popitem(last=False)
            return self._traces[signature]

    def _trace(self, call: Call) -> Traced:
        trace = Trace(self.remote)
        with trace.active(), modes.changed(tracks_gradients=True):
            leaves, structure = trees.flatten(call.record(self.body, trace))
            is_output = [_is_output(leaf) for leaf in leaves]
            outputs = [name_in(trace, leaf) for leaf in itertools.compress(leaves, is_output)]
        # A loaded function has the setting of the version that was just traced.
        graph = trace.finish(outputs, getattr(self.body, "saved_tf32", self._tf32))
        marked = [
            Tensor if output else leaf for leaf, output in zip(leaves, is_output, strict=True)
        ]
        handle = self.remote.register(graph)
        return Traced(graph, handle, list(trace.captured), trace.has_read_shapes, structure, marked)

    def recover(self, call: Call, traced: Traced, error: Error, attempts: int) -> bool:
        """Deal with a failure that only means "send it again", and say whether this was one."""
        if attempts < _MAX_ATTEMPTS and isinstance(error, GraphNotFoundError):
            self.remote.register(traced.graph)
            return True
        if attempts < _MAX_ATTEMPTS and isinstance(error, StaleGraphError):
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
