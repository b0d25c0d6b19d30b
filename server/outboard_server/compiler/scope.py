"""Lowering, which walks a graph's nodes and has each operator emit its primitives.

A graph reads and overwrites names, whereas a value is assigned once. The scope tracks which value
each name holds, and which blobs and random streams the run has changed.
"""

import contextlib
import copy
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from outboard_kernels.dtypes import FLOAT64, FLOATS, INT64, UINT64
from outboard_kernels.program import Spec
from outboard_protocol import wire
from outboard_protocol.errors import (
    BlobNotFoundError,
    DataDependentError,
    DtypeError,
    Error,
    GraphError,
    LimitError,
    StaleGraphError,
    quoted,
    suggestion,
)
from outboard_server.compiler import primitives as p
from outboard_server.compiler.checks import Checks
from outboard_server.compiler.graph.module import Graph, Module, Node
from outboard_server.compiler.graph.origins import locate
from outboard_server.compiler.primitives import ForeignBlob, Key, Place, RandomStream, Value
from outboard_server.compiler.segments import Feed, Lowered, Segmenter

# A gradient keeps the values of every trip of a loop in host memory, so their number is limited.
MAX_DIFFERENTIATED_OPERATORS = 1_000_000
_DRAW = Spec(UINT64, (4,))

# What a graph can assign: a name, a random stream or, as None, the draw that its draws derive from.
Variable: TypeAlias = str | RandomStream | None


class HasSpec(Protocol):
    @property
    def spec(self) -> Spec: ...


def missing_blob(name: str, known: Mapping[Any, object]) -> BlobNotFoundError:
    hint = suggestion(name, (key for key in list(known) if isinstance(key, str)))
    return BlobNotFoundError(f"there is no blob {quoted(name)}{hint}")


class Scope:
    """The lowering of one run: the names in force, and the value that each holds now."""

    def __init__(self, module: Module, blobs: Mapping[Any, HasSpec], segmenter: Segmenter) -> None:
        self.meter = segmenter.meter
        self.origin = ""
        self.autocast: np.dtype | None = None
        # If set, this overrides dropout's and batch norm's flags.
        self.training: bool | None = None
        self._stream: RandomStream | None = None
        self._module = module
        self._blobs = blobs
        self._segmenter = segmenter
        self._frames: list[dict[str, Value]] = []  # the local names of each call
        self._graph = module.graph  # that of the innermost call
        self._stored: dict[Key, Value] = {}  # the blobs and random streams as the run found them
        self._changes: dict[Key, Value] = {}  # those that it has assigned
        self._applied = 0
        self._replayed_draw: Value | None = None
        self._examples: tuple[Value, ...] = ()  # the example's number in each enclosing Vmap
        self._unknown_examples: tuple[Value, ...] = ()  # those of them that are stand-ins
        self.checks = Checks()
        self.is_staging = False  # whether this lowers a body, whose values cannot be read
        self.is_backward = False  # whether that body is a custom gradient, which must be staged
        self.gradient_requests: list[tuple[Sequence[Value], Sequence[Value]]] = []  # of a body
        # Operators note here what they have read, so that the like layers after them need not.
        self.answers: dict[Hashable, int] = {}

    @property
    def is_describing(self) -> bool:
        """Whether this lowering only works out specs, and so cannot read any value."""
        return self._segmenter.is_describing

    @property
    def differentiates(self) -> bool:
        """Whether the run asks for any gradient."""
        return self._module.differentiates

    @property
    def tells_presence(self) -> bool:
        """Whether the run asks which gradients are absent. A custom gradient never is."""
        return self._module.tells_presence and not self.is_backward

    @property
    def clamps_windows(self) -> bool:
        """Whether a slice at a run-time offset may reach beyond its axis."""
        return self._module.clamps_windows

    def is_training(self, flag: bool) -> bool:
        """Return whether a layer trains: its own flag decides unless the call overrides it."""
        return flag if self.training is None else self.training

    def run(self, feeds: Sequence[Feed]) -> None:
        """Lower the module and run all of its segments."""
        with self._as_current_trace():
            self._segmenter.finish(self._lower(feeds))

    def output_specs(self, feeds: Sequence[Feed]) -> list[Spec]:
        with self._as_current_trace():
            return [output.spec for output in self._lower(feeds).outputs]

    def call_privately(
        self, graph: Graph, arguments: Sequence[Value], aliases: bool = False
    ) -> list[Value]:
        """Lower a graph that has local names of its own, and shares only the blobs."""
        names: dict[str, Value] = {}
        self._frames.append(names)
        caller, self._graph = self._graph, graph
        self._bind(graph, arguments, aliases)
        # Forget names that nothing will read, so that no segment keeps them. Gradients need all.
        last_readers = {} if self._module.differentiates else graph.last_readers
        for position, node in enumerate(graph.nodes):
            self._apply(node)
            for name in last_readers.get(position, ()):
                names.pop(name, None)
        outputs = [self[name] for name in graph.outputs]
        self._frames.pop()
        self._graph = caller
        return outputs

    def call(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        """Lower a graph that shares the names around it."""
        self._bind(graph, arguments)
        for node in graph.nodes:
            self._apply(node)
        return [self[name] for name in graph.outputs]

    def describe(self, graph: Graph, arguments: Sequence[Value]) -> list[Spec]:
        """Return the specs of `call`'s results, without running or assigning anything."""
        probe = self._fork()
        probe._segmenter, probe.checks = Segmenter(self._module, None, self.meter), Checks()
        with probe._as_current_trace():
            return [p.strong(output).spec for output in probe.call(graph, arguments)]

    @contextlib.contextmanager
    def staging(self, variables: Mapping[Variable, Value]) -> Iterator["Scope"]:
        """Yield the scope of a body, in which these variables have other values than here."""
        inner = self._fork()
        inner.is_staging = True
        with inner._as_current_trace():
            for variable, value in variables.items():
                inner.assign(variable, value)
            yield inner

    @contextlib.contextmanager
    def example(self, index: Value) -> Iterator["Scope"]:
        """Yield the scope of the example with this number, which a stand-in leaves open."""
        inner = self._fork()
        inner.gradient_requests = self.gradient_requests
        inner._examples += (index,)
        if index.primitive == "input":
            inner._unknown_examples += (index,)
        with inner._as_current_trace():
            yield inner

    def assigned_since(self, outer: "Scope") -> dict[Variable, Value]:
        """Return what a body's scope has assigned, but for the names that only the body knows."""
        shared = outer._frames[-1].keys() | self._module.graph.free_names
        variables: list[Variable] = [name for name in self._frames[-1] if name in shared]
        for key in self._changes:
            variables.append(key if isinstance(key, RandomStream) else f"{wire.BLOB_PREFIX}{key}")
        values = {variable: self.find(variable) for variable in [*variables, None]}
        return {k: v for k, v in values.items() if v is not None and v is not outer.find(k)}

    def find(self, variable: Variable) -> Value | None:
        if variable is None:
            return self._replayed_draw
        if isinstance(variable, RandomStream):
            return self._state(variable)
        blob = variable.removeprefix(wire.BLOB_PREFIX)
        if blob == variable:
            return self._frames[-1].get(variable)
        return self._state(blob) if blob in self._changes or blob in self._blobs else None

    def assign(self, variable: Variable, value: Value) -> None:
        if variable is None:
            self._replayed_draw = value
        elif isinstance(variable, RandomStream):
            self.set_stream(variable, value)
        else:
            self[variable] = value

    def foreign(self, blob: ForeignBlob) -> Value:
        if blob not in self._stored:
            self._stored[blob] = value = _input(self._blobs[blob].spec, Place(blob))
            value.label = _label(f"{blob.workspace}/{blob.name}")
        return self._stored[blob]

    def note_gradient(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        if self.is_staging:
            self.gradient_requests.append((targets, sources))

    def yield_point(self) -> None:
        self.meter.yield_point()

    def needs_host(self, value: Value) -> bool:
        """Return whether a value is all or a view of a tensor that has to stay on the host."""
        on_host = self._segmenter.on_host
        return on_host.is_firm and on_host.source_of(value) is not None

    def can_read(self, value: Value) -> bool:
        """Return whether a value has one contents, rather than one for each trip or example."""
        unknown = self._unknown_examples
        behind = p.made_since(unknown[0].serial - 1, [value]) if unknown else ()
        return not self.is_staging and set(unknown).isdisjoint(behind)

    def read(self, value: Value) -> np.ndarray:
        self._require_running()
        if not self.can_read(value):
            raise DataDependentError("needs the contents of a value that differs between examples")
        return self._segmenter.read(value, self._named())

    def settle(self, *values: Value) -> None:
        """Compute all pending values. A loop does so on each trip, so its trips share a plan."""
        self.yield_point()
        self._require_running()
        if not self._unknown_examples:
            self._segmenter.settle([*values, *self._named()])

    def next_draw(self) -> Value:
        """Return a fresh draw, and advance the counter that it came from."""
        if (draw := self._replayed_draw) is not None:
            self._replayed_draw = draw + p.constant([0, 0, 0, 2**32], UINT64)
        else:
            stream = self._stream
            assert stream is not None, f"{self.origin} is not declared random"
            draw = self._state(stream)
            self.set_stream(stream, draw + p.constant([0, 0, 1, 0], UINT64))
        return functools.reduce(p.draw_of_example, self._examples, draw)

    @contextlib.contextmanager
    def drawing_from(self, draw: Value) -> Iterator[None]:
        """Derive the block's draws from `draw`, so that the same draw repeats its numbers."""
        outer, self._replayed_draw = self._replayed_draw, draw
        yield
        self._replayed_draw = outer

    def look_for_nan(self, value: Value, what: str) -> None:
        if self._module.find_nans and value.dtype in FLOATS:
            self.checks.require(p.equal(value, value), f"the first NaN is in {what}")

    def set_stream(self, stream: RandomStream, next_draw: Value) -> None:
        self._changes[stream] = next_draw

    def __getitem__(self, name: str) -> Value:
        blob = name.removeprefix(wire.BLOB_PREFIX)
        if blob != name:
            return self._state(blob)
        if name not in self._frames[-1]:
            raise GraphError(f"nothing has assigned {quoted(name)} on the path taken")
        return self._frames[-1][name]

    def __setitem__(self, name: str, value: Value) -> None:
        blob = name.removeprefix(wire.BLOB_PREFIX)
        if blob != name:
            self._changes[blob] = value = p.strong(value)
        else:
            self._frames[-1][name] = value
        self._name(value, name)

    def _name(self, value: Value, name: str) -> None:
        if not name.startswith(wire.UNNAMED_PREFIX):
            value.label = _label(name)
        if self.differentiates:
            graph = self._module.graph if name.startswith(wire.BLOB_PREFIX) else self._graph
            value.is_watched |= name in graph.watched_names

    @contextlib.contextmanager
    def _as_current_trace(self) -> Iterator[None]:
        token = p.current_trace.set(self)
        try:
            yield
        finally:
            p.current_trace.reset(token)

    def _lower(self, feeds: Sequence[Feed]) -> Lowered:
        """Lower the whole module, running every segment but the last, and return what is left."""
        outputs = self.call_privately(self._module.graph, self._feeds(feeds))
        changes = self._changes
        p.require_tensors([*outputs, *changes.values()], "outputs and blobs")
        return Lowered([p.strong(output) for output in outputs], changes, self.checks.roots)

    def _fork(self) -> "Scope":
        """Return a scope that starts as this one is, and whose assignments do not reach it."""
        fork = copy.copy(self)
        fork._frames, fork._changes = [dict(self._frames[-1])], dict(self._changes)
        fork.gradient_requests = []
        return fork

    def _require_running(self) -> None:
        if self.is_staging:
            body = "the shapes in a backward function" if self.is_backward else "a staged graph"
            raise DataDependentError(f"{body} cannot depend on a value's contents")

    def _state(self, key: str | RandomStream) -> Value:
        """Return the value that a blob or a random stream has now."""
        if key not in self._changes and key not in self._stored:
            self._stored[key] = (
                self._load(key) if isinstance(key, str) else _input(_DRAW, Place(key))
            )
        return self._changes[key] if key in self._changes else self._stored[key]

    def _named(self) -> list[Value]:
        """Return the values that later nodes can still reach, and so a segment must keep."""
        local = (value for names in self._frames for value in names.values())
        return [*self._changes.values(), *local, *self.checks.roots]

    def _load(self, blob: str) -> Value:
        stored = self._blobs.get(blob)
        if stored is None:
            raise missing_blob(blob, self._blobs)
        assumed = self._module.assumed_blobs.get(blob, stored.spec)
        if assumed != stored.spec:
            raise StaleGraphError(f"the blob {quoted(blob)} is {stored.spec}, not {assumed}")
        value = _input(stored.spec, Place(blob))
        self._name(value, wire.BLOB_PREFIX + blob)
        return value

    def _feeds(self, feeds: Sequence[Feed]) -> list[Value]:
        values = [_input(spec, self._segmenter.feed_place(on_host)) for spec, on_host in feeds]
        for value, (name, weak) in zip(values, self._module.graph.inputs, strict=False):
            if weak and (value.shape or value.dtype not in (FLOAT64, INT64, UINT64)):
                raise DtypeError(f"the weak input {quoted(name)} is {value}, not a 64-bit scalar")
            value.weak = weak
            self.origin = f"the argument {_label(name)}"
            self.look_for_nan(value, "its data")
        return values

    def _bind(self, graph: Graph, arguments: Sequence[Value], aliases: bool = False) -> None:
        if len(arguments) != len(graph.inputs):
            raise GraphError(f"the graph has {len(graph.inputs)} inputs, and got {len(arguments)}")
        for (name, _), argument in zip(graph.inputs, arguments, strict=True):
            self[name] = argument if aliases else p.copy(argument)

    def _apply(self, node: Node) -> None:
        """Lower one node, and assign its results to the names of its outputs."""
        self.yield_point()
        self._applied += 1
        outer = self.origin, self.autocast, self._stream
        self.origin, self._stream = node.origin, node.stream
        if node.autocast is not None:
            self.autocast = node.autocast
        try:
            if self._module.differentiates and self._applied > MAX_DIFFERENTIATED_OPERATORS:
                raise LimitError(
                    f"a run with a gradient may apply {MAX_DIFFERENTIATED_OPERATORS:,} operators"
                )
            inputs = [self[name] if name else None for name in node.inputs]
            start = p.next_serial()
            results = node.operator.lower(
                inputs, node.attributes, output_count=len(node.outputs), scope=self
            )
            if len(results) < len(node.outputs):
                raise GraphError(f"gives {len(results)} output(s), not {len(node.outputs)}")
            # Each assignment gets a value of its own, so that a gradient request can name it.
            is_shared = len(results) > 1 or node.subgraphs
            for name, value in zip(node.outputs, results, strict=False):
                is_distinct = node.operator.aliases or (value.serial > start and not is_shared)
                if name:
                    self[name] = value if is_distinct else p.copy(value)
                    self.look_for_nan(value, "its result")
        except Error as error:
            raise locate(error, node.origin) from None
        self.origin, self.autocast, self._stream = outer


def _input(spec: Spec, place: Place) -> Value:
    value = Value("input", (), {}, spec)
    value.place = place
    return value


def _label(name: str) -> str:
    bare = name.removeprefix(wire.BLOB_PREFIX)
    return bare if len(bare) <= 80 and bare.isprintable() else quoted(bare)
