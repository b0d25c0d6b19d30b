"""Python functions that are traced once and then run on the server."""

import copy
import functools
import inspect
import secrets
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from outboard._src import job_arguments, jobs, ops, saved
from outboard._src.drawing import Drawing
from outboard._src.eager.tensor import EagerTensor, Executor, note_untracked_blobs
from outboard._src.job_options import JobOptions
from outboard._src.modes import assigned, changed, current_modes
from outboard._src.pipeline import Pipeline, Steps
from outboard._src.profiling.measuring import measure
from outboard._src.profiling.profile import Profile
from outboard._src.tensor import Tensor, entered
from outboard._src.trace_cache.cache import TraceCache, Traced
from outboard._src.trace_cache.calls import Call
from outboard._src.tracing import trees
from outboard._src.tracing.trace import current_trace
from outboard._src.tracing.updates import Updates, eager_updates
from outboard._src.transport import outcomes
from outboard._src.transport.remote import check_timeout
from outboard._src.transport.remote_graph import StepOptions
from outboard._src.transport.session import Held
from outboard_protocol import graph
from outboard_protocol.errors import InvalidArgumentError, TracingError


class Function:
    """What `@ws.function` makes. A call is one round trip.

    Arrays go in and come out. If any argument is an eager tensor, so are the results.
    """

    def __init__(
        self,
        executor: Executor,
        body: Callable[..., Any],
        tf32: bool = False,
        timeout: float | None = None,
    ) -> None:
        if not callable(body):
            raise InvalidArgumentError(f"ws.function takes a function, not {type(body).__name__}")
        functools.update_wrapper(self, body, updated=())
        self._executor = executor
        self._remote = executor.remote
        self._body = body
        self._traces = TraceCache(self._remote, body, tf32)
        seconds = None if timeout is None else check_timeout(timeout) or 0
        self._options = StepOptions(timeout=seconds, owner=secrets.token_hex(12))
        self._make_another = functools.partial(Function, executor, body, tf32, timeout)
        self._by_instance: dict[int, Function] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> "Function":
        """Bind the function as a method. Each instance has its own traces and random streams."""
        if instance is None or not inspect.isfunction(self._body):
            return self
        method = types.MethodType(self._body, instance)
        bound = copy.copy(self._function_of(instance))  # Only the copy keeps the instance alive.
        bound._body, bound._traces = method, bound._traces.sharing_with(method)
        functools.update_wrapper(bound, method, updated=())
        return bound

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_trace():  # A function that another calls becomes a part of that one's graph.
            return self._body(*args, **kwargs)
        call = Call.of(self._remote, args, kwargs)
        if Held not in map(type, call.inputs):
            return self._traces.using(call.key, lambda traced: traced.run(call, self._options))
        arguments = trees.flatten((args, kwargs))[0]
        if _needs_history(arguments) or _needs_history(self._traces.get(call.key).enclosed):
            return self._run_eagerly(args, kwargs)
        return self._traces.using(call.key, lambda traced: self._run_held(traced, call, arguments))

    def map(self, batches: Iterable[Any]) -> Steps:
        """Call the function on each tuple of arguments, in order, with several calls in flight."""
        _require_untraced("map")
        return Steps(Pipeline(self._traces, batches, self._options))

    def start(self, /, *args: Any, steps: int, every: int = 1, **kwargs: Any) -> jobs.Job:
        """Have the server call the function `steps` times, with these arguments each time.

        The job goes on through disconnects and restarts. It keeps the result of one step in
        `every`, and of the last. These keywords are the job's too:

        - `name` is a name by which `Workspace.job` finds it.
        - `evaluate` is a function that runs after every `evaluate_every` steps, and after the last.
        - `keep_best` keeps a checkpoint of the best evaluation. It is True or "min", "max", or
          `(key, "min" | "max")` to choose one of several numbers.
        - `patience` ends the job after so many evaluations in a row without improvement.
        """
        _require_untraced("start")
        options = JobOptions.take(self._body, args, kwargs, steps, every)
        call, name = Call.of(self._remote, args, kwargs), getattr(self._body, "__name__", "")
        arguments = job_arguments.encode(call.key, self._body, call.inputs)
        start = functools.partial(jobs.start, self._remote, name, arguments, options)
        if not (evaluate := options.evaluate):
            return self._preparing(call, start)
        function = self._evaluator(evaluate.func)
        evaluation = Call.of(self._remote, evaluate.args, evaluate.keywords)
        return self._preparing(
            call, lambda step: function._preparing(evaluation, functools.partial(start, step))
        )

    def save(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Keep the function in its workspace, as traced for these arguments. It does not run."""
        key = Call.of(self._remote, args, kwargs).key
        labels, timeout = key.names(self._body), self._options.timeout
        save = functools.partial(saved.save, self._executor, name, labels, timeout=timeout)
        self._traces.using(key, save, runs=False)

    def draw(self, *args: Any, **kwargs: Any) -> Drawing:
        """Return a picture of the function's graph for these arguments. It does not run."""
        key = Call.of(self._remote, args, kwargs).key
        return Drawing(graph.decode(self._traces.using(key, lambda t: t.encoded, runs=False)))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure where such a call's time and memory go. Its several runs change nothing."""
        _require_untraced("profile")
        call, name = Call.of(self._remote, args, kwargs), getattr(self._body, "__name__", "step")
        return measure(name, self._traces, call, self._options)

    @outcomes.reporting
    def _run_held(self, traced: Traced, call: Call, arguments: list[Any]) -> Any:
        """Run the graph, and return the function's result with eager tensors in it."""
        outputs = self._remote.session.new_tensors(sum(leaf is Tensor for leaf in traced.leaves))
        traced.graph.run(call.inputs + traced.captured, self._options, hold=outputs)
        tensors = [EagerTensor(self._executor, held) for held in outputs]
        note_untracked_blobs(tensors, [*arguments, *traced.enclosed], traced.blobs_behind)
        return traced.result(tensors)

    @outcomes.reporting
    def _run_eagerly(self, args: Any, kwargs: Any) -> Any:
        """Run the body one operation at a time, so that a history goes through it."""
        with entered(self._executor):
            args, kwargs = _with_arrays_as_tensors((args, kwargs))
        caller = eager_updates.get()  # A function that another calls is a part of that one.
        updates = caller or Updates()
        updates.scalar_arguments.update(
            leaf._held
            for leaf in trees.flatten((args, kwargs))[0]
            if isinstance(leaf, EagerTensor) and not leaf.ndim
        )
        owning = changed(random_owner=self._options.owner)
        with entered(self._executor), assigned(eager_updates, updates), owning:
            results = _with_tensors_copied(self._body(*args, **kwargs))
        if not caller:
            updates.refuse_lost()
        return results

    def _preparing(self, call: Call, start: Callable[[jobs.Prepared], jobs.Job]) -> jobs.Job:
        return self._traces.using(
            call.key, lambda traced: start(jobs.Prepared(traced, call, self._options)), runs=False
        )

    def _evaluator(self, evaluate: Callable[..., Any]) -> "Function":
        if not isinstance(evaluate, Function):
            return Function(self._executor, evaluate)
        if not evaluate._remote.is_same(self._remote):
            raise InvalidArgumentError("evaluate must be a function of the job's own workspace")
        return evaluate

    def _function_of(self, instance: Any) -> "Function":
        """Return the instance's own function. Kept on the instance, a copy would share it."""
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

    def _map_carrying(self, state: list[Tensor], batches: Iterable[tuple[Any, ...]]) -> Steps:
        """Map a function from `(state, *batch)` to `(state, result)`, updating the state in place.

        Nothing else may refer to the state's tensors.
        """
        options = self._options._replace(carried=len(state))
        return Steps(Pipeline(self._traces, ((state, *batch) for batch in batches), options))

    def _dry_run(self, body: Callable[..., Any]) -> "Function":
        """Return a function whose calls change nothing, and all draw the same random numbers."""
        function = Function(self._executor, body)
        function._options = StepOptions(timeout=self._options.timeout, dry_run=True)
        return function


def _require_untraced(method: str) -> None:
    if current_trace():
        raise TracingError(f"{method} cannot be used inside a traced function")


def _with_arrays_as_tensors(arguments: Any) -> Any:
    """Convert arrays, as tracing does. Otherwise `x *= 2` would change the caller's array."""
    leaves, structure = trees.flatten(arguments)
    tensors = (ops.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves)
    return trees.unflatten(structure, tensors)


def _with_tensors_copied(results: Any) -> Any:
    """Copy the results, since the body may return an argument or a tensor that it encloses."""
    leaves, structure = trees.flatten(results)
    copies = (leaf.copy() if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    return trees.unflatten(structure, copies)


def _needs_history(leaves: Iterable[Any]) -> bool:
    is_tracked = any(isinstance(leaf, EagerTensor) and leaf.requires_grad for leaf in leaves)
    return is_tracked and current_modes.get().tracks_gradients
