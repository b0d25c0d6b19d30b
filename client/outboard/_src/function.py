"""Python functions that are traced once and then run on the server."""

import copy
import functools
import inspect
import itertools
import secrets
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from outboard._src import jobs, ops, saved
from outboard._src.drawing import Drawing
from outboard._src.eager.executor import Executor
from outboard._src.eager.tensor import EagerTensor, note_untracked_blobs
from outboard._src.modes import changed, current_modes
from outboard._src.pipeline import Steps
from outboard._src.profiling.measuring import measure
from outboard._src.profiling.profile import Profile
from outboard._src.tensor import Tensor, entered
from outboard._src.trace_cache.cache import TraceCache
from outboard._src.trace_cache.calls import Call
from outboard._src.tracing import trees
from outboard._src.tracing.trace import current_trace
from outboard._src.tracing.updates import Updates, eager_updates
from outboard._src.transport import outcomes
from outboard._src.transport.remote import check_timeout
from outboard._src.transport.session import Held
from outboard_protocol import graph
from outboard_protocol.errors import Error, InvalidArgumentError, TracingError


class Function:
    """What `@ws.function` makes. A call is one round trip.

    Arrays go in and come out. If any argument is an eager tensor, so are the results.
    """

    def __init__(
        self, executor: Executor, body: Callable[..., Any], tf32: bool, timeout: float | None
    ) -> None:
        if not callable(body):
            raise InvalidArgumentError(f"ws.function takes a function, not {type(body).__name__}")
        functools.update_wrapper(self, body, updated=())
        self._executor = executor
        self._remote = executor.remote
        self._body = body
        self._traces = TraceCache(self._remote, body, tf32)
        self._step_fields: dict[str, Any] = {
            "timeout": self._remote.timeout if timeout is None else check_timeout(timeout),
            "owner": secrets.token_hex(12),  # of the streams of its seeded operators
        }
        self._make_another = functools.partial(Function, executor, body, tf32, timeout)
        self._by_instance: dict[int, Function] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> "Function":
        """As a method, it has traces and random streams of its own for each instance."""
        if instance is None or not inspect.isfunction(self._body):
            return self
        method = types.MethodType(self._body, instance)
        bound = copy.copy(self._function_of(instance))  # only the copy keeps the instance alive
        bound._body, bound._traces = method, bound._traces.sharing_with(method)
        functools.update_wrapper(bound, method, updated=())
        return bound

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_trace():  # called by another function, whose graph it becomes a part of
            return self._body(*args, **kwargs)
        call = Call.of(self._remote, args, kwargs)
        is_eager = Held in map(type, call.feeds)
        if is_eager and (
            _needs_history((args, kwargs)) or _needs_history(self._traces.get(call).enclosed)
        ):
            with outcomes.Reporting():
                return self._run_eagerly(args, kwargs)
        for attempts in itertools.count(1):
            traced = self._traces.get(call)
            held = sum(leaf is Tensor for leaf in traced.leaves) if is_eager else None
            inputs = [*call.feeds, *traced.captured]
            with outcomes.Reporting():
                answer = self._remote.run_holding(traced.handle, inputs, held, **self._step_fields)
                if not isinstance(answer, Error):
                    if is_eager:
                        answer = [EagerTensor(self._executor, output) for output in answer]
                        operands = [*trees.flatten((args, kwargs))[0], *traced.enclosed]
                        note_untracked_blobs(answer, operands, traced.blobs_behind)
                    return traced.result(answer)
            if not self._traces.recover(call, traced, answer, attempts):
                raise answer

    def map(self, batches: Iterable[Any]) -> Steps:
        """Call the function on each tuple of arguments, in order, with several calls in flight."""
        if current_trace():
            raise TracingError("map cannot be used inside a traced function")
        return Steps(self._traces, batches, self._step_fields)

    def start(self, /, *args: Any, steps: int, every: int = 1, **kwargs: Any) -> jobs.Job:
        """Have the server call the function `steps` times, with these arguments each time.

        The job goes on through disconnects and restarts. It keeps the result of one step in
        `every`, and of the last.
        """
        if current_trace():
            raise TracingError("start cannot be used inside a traced function")
        call, name = Call.of(self._remote, args, kwargs), getattr(self._body, "__name__", "")
        attempts = itertools.count(1)
        while True:
            traced = self._traces.get(call)
            try:
                return jobs.start(
                    self._remote, name, traced, call.feeds, self._step_fields, steps, every
                )
            except Error as error:
                if not self._traces.recover(call, traced, error, next(attempts)):
                    raise

    def save(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Keep the function in its workspace, as traced for these arguments. It does not run."""
        call = Call.of(self._remote, args, kwargs)
        for attempts in itertools.count(1):
            traced = self._traces.get(call)
            try:
                return saved.save(self._executor, name, call, call.names(self._body), traced)
            except Error as error:
                if not self._traces.recover(call, traced, error, attempts):
                    raise

    def draw(self, *args: Any, **kwargs: Any) -> Drawing:
        """A picture of the function's graph for these arguments. It does not run."""
        return Drawing(graph.decode(self._traces.get(Call.of(self._remote, args, kwargs)).graph))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Where the time and memory of such a call go. It runs several times, changing nothing."""
        if current_trace():
            raise TracingError("profile cannot be used inside a traced function")
        call, name = Call.of(self._remote, args, kwargs), getattr(self._body, "__name__", "step")
        return measure(name, self._traces, call, self._step_fields)

    def _run_eagerly(self, args: Any, kwargs: Any) -> Any:
        """Run the body one operation at a time, so that a history goes through it."""
        with entered(self._executor):
            args, kwargs = _with_arrays_as_tensors((args, kwargs))
        caller = eager_updates.get()  # a function that another calls is a part of that one
        updates = caller or Updates()
        updates.scalar_arguments.update(
            leaf._held
            for leaf in trees.flatten((args, kwargs))[0]
            if isinstance(leaf, EagerTensor) and not leaf.ndim
        )
        token = eager_updates.set(updates)
        try:
            with entered(self._executor), changed(stream_owner=self._step_fields["owner"]):
                results = _with_tensors_copied(self._body(*args, **kwargs))
        finally:
            eager_updates.reset(token)
        if not caller:
            updates.refuse_lost()
        return results

    def _function_of(self, instance: Any) -> "Function":
        """Kept outside the instance, or a copy of that would run the original's traces."""
        if (key := id(instance)) not in self._by_instance:
            try:
                weakref.finalize(instance, self._by_instance.pop, key, None).atexit = False
            except TypeError:
                raise TracingError(
                    f"a method of {type(instance).__name__} can be a ws.function only if the "
                    "class allows weak references; add '__weakref__' to its __slots__"
                ) from None
            self._by_instance.setdefault(key, self._make_another())
        return self._by_instance[key]

    def _rehearsal(self, body: Callable[..., Any]) -> "Function":
        """Another function of this workspace, whose calls change nothing and draw alike."""
        function = Function(self._executor, body, False, self._step_fields["timeout"])
        function._step_fields |= {"owner": "", "dry_run": True}
        return function


def _with_arrays_as_tensors(arguments: Any) -> Any:
    """As they are when the body is traced. Otherwise `x *= 2` would change the caller's array."""
    leaves, structure = trees.flatten(arguments)
    tensors = (ops.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves)
    return trees.unflatten(structure, tensors)


def _with_tensors_copied(results: Any) -> Any:
    """The body may give an argument or a tensor that it encloses, which must stay the owner's."""
    leaves, structure = trees.flatten(results)
    copies = (leaf.copy() if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    return trees.unflatten(structure, copies)


def _needs_history(arguments: Any) -> bool:
    leaves, _ = trees.flatten(arguments)
    is_tracked = any(isinstance(leaf, EagerTensor) and leaf.requires_grad for leaf in leaves)
    return is_tracked and current_modes.get().tracks_gradients
