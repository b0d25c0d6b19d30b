"""Operators in place and with `out=`, as derived from those that return new tensors."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from outboard._src.modes import assigned
from outboard.torch._dispatch import metas
from outboard.torch._lazy import lines
from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import LOWERINGS, Lowering, Number, aten, expected, tensor

_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def pure_form(op: OpOverload) -> OpOverload | None:
    """Return the operator that gives what this one writes to its first argument or to `out`."""
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    candidates = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    pure = [other for other in candidates if not other._schema.is_mutable]
    return next((other for other in pure if _parameters(other) == _parameters(op)), None)


def _parameters(op: OpOverload) -> list[str]:
    given = [p for p in op._schema.arguments if not p.is_out]
    return [str(p.type) for p in given if not (p.kwarg_only and p.name in _TENSOR_OPTIONS)]


def in_place(pure: OpOverload) -> Lowering:
    def lower(target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return target.copy_(pure(target, *args, **kwargs))

    def lower_with_numbers(*args: Any, **kwargs: Any) -> torch.Tensor:
        # PyTorch would take no `Number`, so this calls the lowering itself.
        examples = [x.example if isinstance(x, Number) else x for x in args]
        options = {name: x.example if isinstance(x, Number) else x for name, x in kwargs.items()}
        with assigned(expected, meta := metas.run(pure, examples, options)):
            result = LOWERINGS[pure].function(*args, **kwargs)
        return args[0].copy_(tensor(result, meta) if type(result) is Value else result)

    takes_numbers = pure in LOWERINGS and LOWERINGS[pure].takes_numbers
    return Lowering(lower_with_numbers if takes_numbers else lower, takes_numbers)


def with_out(op: OpOverload, pure: OpOverload) -> Callable[..., Any]:
    names = [parameter.name for parameter in op._schema.arguments if parameter.is_out]
    options = {parameter.name for parameter in pure._schema.arguments if parameter.kwarg_only}

    def perform(*args: Any, **kwargs: Any) -> Any:
        given, outs = dict(kwargs), [kwargs.pop(name) for name in names]
        # A factory or a reduction takes these from the tensor that it fills.
        for option in options & {"dtype", "device"}:
            kwargs[option] = kwargs.get(option) or getattr(outs[0], option)
        results = pure(*args, **kwargs)
        results = results if isinstance(results, tuple) else (results,)
        if _dtypes(outs) != _dtypes(results):  # The meta kernel knows if this operator converts.
            with contextlib.suppress(NotImplementedError):
                metas.run(op, args, given)
        filled = tuple(map(functools.partial(_fill, op), outs, results))
        return filled if len(filled) > 1 else filled[0] if op._schema.returns else None

    return perform


def _dtypes(tensors: Any) -> list[torch.dtype]:
    return [x.dtype for x in tree_leaves(tensors)]


def _fill(op: OpOverload, out: Any, result: Any) -> Any:
    if isinstance(out, list):
        return [_fill(op, *pair) for pair in zip(out, result, strict=True)]
    if out.device != result.device or not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(
            f"{op.overloadpacket.__name__} at {lines.current()}: a result of {result.dtype} on "
            f"{result.device} cannot be written to a tensor of {out.dtype} on {out.device}"
        )
    if out.shape != result.shape:
        aten.as_strided_(out.resize_(result.shape), result.shape, result.stride())
    return out.copy_(result)
