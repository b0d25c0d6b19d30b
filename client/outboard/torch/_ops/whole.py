"""Keeps whole the layers that PyTorch would take apart before the device sees them.

`@composes` puts a function of ours in the place of one of PyTorch's composite operators, above
autograd. That function calls operators made with `@whole`, whose gradients are the server's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.autograd import forward_ad

from outboard.torch._ops.lowering import Tensor, lowers, node, nodes, performs, tensor
from outboard.torch._tensors.tensor import NAME, RemoteTensor

_Function = Callable[..., Any]
_Formula = Callable[..., list[Tensor]]

# Definitions and kernels last only as long as these objects.
_definitions = torch.library.Library(NAME, "FRAGMENT")
_kernels = torch.library.Library("aten", "IMPL")


def composes(op: OpOverload, *, always: bool = False) -> Callable[[_Function], _Function]:
    """Register a function that autograd sees through, in place of PyTorch's own.

    Transforms such as `torch.func.grad`, and tracers, know only PyTorch's operators. So they get
    PyTorch's function, unless ours is `always` fit because it calls nothing that is `whole`.
    """

    def register(function: _Function) -> _Function:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            is_fit = always or (forward_ad._current_level < 0 and _are_plain(args))
            return (function if is_fit else op.decompose)(*args, **kwargs)

        _kernels.impl(op, kernel, "AutogradPrivateUse1")
        return performs(op)(function)  # Inference mode skips autograd's kernels.

    return register


def _are_plain(args: Sequence[Any]) -> bool:
    return all(
        _are_plain(x) if isinstance(x, list) else isinstance(x, RemoteTensor) or x.is_cpu
        for x in args
        if isinstance(x, list | Tensor)
    )


class Whole:
    """An operator of our own. Its lowering gives a list of tensors, and takes no keywords."""

    def __init__(self, name: str, parameters: str, lower: _Formula) -> None:
        self._name, self._parameters, self._lower = name, parameters, lower
        _definitions.define(f"{name}({parameters}) -> Tensor[]")
        self.op = getattr(getattr(torch.ops, NAME), name).default
        lowers(self.op)(lower)

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return _Differentiated.apply(self, *args)
        return self.op(*args)

    def backward(self, count: int) -> "Whole":
        """Return the operator from sources' positions, `count` seeds and these to gradients."""
        return _backward_of(self, count)


@functools.cache
def _backward_of(forward: Whole, count: int) -> Whole:
    def lower(positions: list[int], *rest: Any) -> list[Tensor]:
        seeds, args = rest[:count], list(rest[count:])
        for k in positions:  # Each copy has a gradient of its own, even if two arguments are one.
            args[k] = tensor(node("onnx.Identity", args[k]), args[k])
        sources = [args[k] for k in positions]
        pairs = [p for p in zip(forward._lower(*args), seeds, strict=True) if p[1] is not None]
        targets, seeds = zip(*pairs, strict=True)
        found = nodes(
            "outboard.Gradient", len(sources), *targets, *seeds, *sources, targets=len(targets)
        )
        return list(map(tensor, found, sources))

    name = f"{forward._name}_backward{count}"
    own = [f"int[] {name}_sources", *(f"Tensor? {name}_seed{k}" for k in range(count))]
    return Whole(name, ", ".join([*own, forward._parameters]), lower)


def whole(lower: _Formula) -> Whole:
    """Make an operator of a lowering, whose annotations give its schema."""
    schema = torch.library.infer_schema(lower, mutates_args=())
    return Whole(lower.__name__.lstrip("_"), schema[1 : schema.index(") ->")], lower)


class _Differentiated(torch.autograd.Function):
    """Backward is a `Whole` too, so gradients of any order are the server's."""

    @staticmethod
    def forward(ctx: Any, operator: Whole, *args: Any) -> tuple[Tensor, ...]:
        ctx.operator, ctx.settings = (
            operator,
            [None if isinstance(x, torch.Tensor) else x for x in args],
        )
        ctx.save_for_backward(*[x if isinstance(x, torch.Tensor) else None for x in args])
        ctx.set_materialize_grads(False)
        return tuple(operator.op(*args))

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.settings, strict=True)
        args = [setting if x is None else x for x, setting in pairs]
        positions = [k for k, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        found = {}
        if any(seed is not None for seed in seeds):
            results = ctx.operator.backward(len(seeds))(positions, *seeds, *args)
            found = dict(zip(positions, results, strict=True))
        return None, *map(found.get, range(len(args)))
