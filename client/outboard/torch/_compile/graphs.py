"""Runs one of Dynamo's graphs, by a recipe for its forward and another for its backward.

A recipe is made by running the graph on stand-ins, with autograd, just as the program would have.
So a compiled model computes what it did before, and its layers stay whole. A graph for which no
recipe can stand is recorded operator by operator.
"""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from outboard.torch._dispatch import modes, recipes
from outboard.torch._dispatch.recipes import Recipe
from outboard.torch._lazy import pacing, record
from outboard.torch._lazy.record import NeedsContents
from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Tensor
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import NAME, RemoteTensor, view_of
from outboard_protocol.errors import UnsupportedError

_MAX_TRACES = 64  # for one graph


class CompiledGraph:
    def __init__(self, graph: GraphModule) -> None:
        self._graph = _with_plain_checkpoints(graph)
        # Dynamo puts tensors whose addresses are marked as static into the graph itself.
        self._own = dict(itertools.chain(graph.named_parameters(), graph.named_buffers()))
        self._traces: dict[Hashable, _Trace | None] = {}

    def __call__(self, *args: Any) -> Sequence[Any]:
        inputs = (*args, *self._own.values())
        tensors = [x for x in inputs if type(x) is RemoteTensor]
        key = modes.current(), *map(_key_of, inputs)
        pacing.before_operator()
        with record.lock:
            if key not in self._traces:
                if len(self._traces) >= _MAX_TRACES:
                    self._traces.clear()
                self._traces[key] = self._trace(inputs, tensors)
            if (trace := self._traces[key]) and trace.serves(tensors):
                return trace.run(tensors)
        return self._graph(*args)

    def _trace(self, inputs: Sequence[Any], tensors: list[RemoteTensor]) -> "_Trace | None":
        def call(stand_ins: list[Tensor]) -> Sequence[Any]:
            given, state = iter(stand_ins), torch.get_rng_state()
            args = [next(given) if type(x) is RemoteTensor else _copy_of(x) for x in inputs]
            count, before = len(args) - len(self._own), modes.current()
            own = dict(zip(self._own, args[count:], strict=True))
            outputs = torch.func.functional_call(self._graph, own, tuple(args[:count]))
            # A recipe could not repeat what the graph does on this machine.
            _require(before == modes.current() and state.equal(torch.get_rng_state()))
            _require(not any(isinstance(x, torch.Tensor) and x.is_cpu and x._version for x in args))
            return outputs

        with contextlib.suppress(_NoRecipe, NeedsContents, UnsupportedError), _unobserved():
            return _Trace(call, tensors)
        return None


class _Trace:
    """A graph's recipes, for inputs of given dtypes and shapes."""

    def __init__(self, call: Any, tensors: list[RemoteTensor]) -> None:
        self._backwards: dict[tuple[bool, ...], Recipe] = {}  # by which outputs have a gradient
        lower = functools.partial(self._lower, call, tensors)
        self._forward = recipes.make("a compiled graph", lower, tensors, None)
        self._writes = [k for k in self._forward.writes if k < len(tensors)]

    def _lower(self, call: Any, tensors: list[RemoteTensor], stand_ins: list[Any]) -> list[Tensor]:
        """Return the graph's tensors, and after them those that only backward needs."""
        args = self._args = list(map(_made_like, tensors, stand_ins))
        values, places = list(map(access.read, args)), [(x._storage, x._layout) for x in args]
        self._returned = call(args)
        outputs = self._outputs = [y for y in self._returned if isinstance(y, torch.Tensor)]
        # Results are new tensors. None can be a view of another, or give an input a new history.
        _require(all(type(y) is RemoteTensor for y in outputs))
        _require(len({x._storage for x in args + outputs}) == len(args + outputs))
        _require(not any(x.grad_fn and x._version for x in args))
        _require(places == [(x._storage, x._layout) for x in args])
        self.is_differentiable = [y.requires_grad for y in outputs]
        needed: list[Value] = []
        if any(self.is_differentiable):
            needed = self._backward_for(tuple(self.is_differentiable)).constants
        positions = {x: k for k, x in enumerate(values) if x.storage}
        self._saved_inputs = [positions[x] for x in needed if x in positions]
        made = [x for x in needed if x not in positions and x.place is None]
        self._saved = [values[k] for k in self._saved_inputs] + made
        storages = [x.storage for x in made if x.storage]
        _require(len(storages) == len(made))  # Otherwise backward has written to one.
        return outputs + [view_of(storage, storage.layout) for storage in storages]

    def _backward_for(self, is_seeded: tuple[bool, ...]) -> Recipe:
        """The recipe's `constants` are the values that it needs of the stand-ins' forward."""

        def lower(seeds: list[Tensor]) -> list[Tensor | None]:
            outputs = list(itertools.compress(self._outputs, is_seeded))
            sources = [x for x in self._args if x.requires_grad]
            with torch.autocast(NAME, enabled=False):
                found = iter(torch.autograd.grad(outputs, sources, seeds, True, allow_unused=True))
            return [next(found) if x.requires_grad else None for x in self._args]

        if is_seeded not in self._backwards:
            seeds = list(itertools.compress(self._outputs, is_seeded))
            self._backwards[is_seeded] = recipes.make("a compiled backward", lower, seeds, None)
        return self._backwards[is_seeded]

    def serves(self, tensors: list[RemoteTensor]) -> bool:
        """Whether no input sees what is written to another, as none of the stand-ins did."""
        written = {tensors[k]._storage for k in self._writes}
        return not written or sum(x._storage in written for x in tensors) == len(written)

    def run(self, tensors: list[RemoteTensor]) -> list[Any]:
        results, count = self._forward.follow(list(tensors)), len(self._outputs)
        torch.autograd.graph.increment_version([tensors[k] for k in self._writes])
        if any(self.is_differentiable):
            saved = [tensors[k] for k in self._saved_inputs] + results[count:]
            results = _Tracked.apply(self, results[:count], saved, *tensors)
        outputs = iter(results)
        return [next(outputs) if isinstance(y, torch.Tensor) else y for y in self._returned]

    def backward(self, seeds: Sequence[Tensor | None], saved: Sequence[Any]) -> list[Tensor | None]:
        given = [seed for seed in seeds if seed is not None]
        if not given:
            return [None] * len(self._args)
        with record.lock:
            recipe = self._backward_for(tuple([seed is not None for seed in seeds]))
            actual = dict(zip(self._saved, map(access.read, saved), strict=True))
            constants = [actual.get(x, x) for x in recipe.constants]
            return recipe._replace(constants=constants).follow(given)


class _Tracked(torch.autograd.Function):
    """Tells autograd that the outputs of a trace's run came from its inputs."""

    @staticmethod
    def forward(ctx: Any, trace: _Trace, outputs: Any, saved: Any, *_: Tensor) -> Any:
        ctx.trace = trace
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, trace.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*[y for y, is_differentiable in pairs if not is_differentiable])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("a compiled graph has no gradients of gradients (create_graph)")
        return None, None, None, *ctx.trace.backward(seeds, ctx.saved_tensors)


class _NoRecipe(Exception):
    """The graph does something that a recipe cannot repeat."""


def _require(condition: bool) -> None:
    if not condition:
        raise _NoRecipe


def _with_plain_checkpoints(graph: GraphModule) -> GraphModule:
    """Dynamo's form of a checkpoint would draw other random numbers when it recomputes."""
    for module in filter(lambda part: isinstance(part, GraphModule), graph.modules()):
        for node in module.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
            node.target, node.kwargs = checkpoint, {"use_reentrant": False}
        module.recompile()
    return graph


def _key_of(x: Any) -> Hashable:
    if type(x) is RemoteTensor:
        return x._layout, x.requires_grad, x.is_leaf
    return repr(x.item()) if _is_number(x) else None if isinstance(x, torch.Tensor) else x


def _is_number(x: Any) -> bool:
    """Dynamo passes a float that may change as a CPU scalar."""
    return isinstance(x, torch.Tensor) and x.is_cpu and not x.ndim and not x.requires_grad


def _copy_of(x: Any) -> Any:
    if type(x) is int:
        return x
    _require(_is_number(x))
    with torch.inference_mode(False):  # The copy needs a version, to tell whether it is written.
        return x.clone()


def _made_like(tensor: RemoteTensor, stand_in: RemoteTensor) -> Tensor:
    """Give a stand-in the tensor's strides, on which views depend, and its part in autograd."""
    if tensor._layout.is_dense:
        stand_in._storage.layout = tensor._layout
        stand_in.data = view_of(stand_in._storage, tensor._layout)
    stand_in.requires_grad_(tensor.requires_grad)
    return stand_in if tensor.is_leaf else stand_in.clone()


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Hide a trace from hooks on saved tensors, as a checkpoint has, and undo its effects here."""
    autograd = torch._C._autograd
    with torch.random.fork_rng([]), contextlib.ExitStack() as stack:
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield
