"""Recipes, which say how to record one operator on tensors of given dtypes and shapes."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import torch

from outboard._src.modes import assigned
from outboard.torch._dispatch.metas import SYMBOLIC
from outboard.torch._lazy import dtypes, record
from outboard.torch._lazy.fragments import Fragment, Outline, fuse
from outboard.torch._lazy.values import Layout, Storage, Value
from outboard.torch._ops.lowering import Number, expected
from outboard.torch._tensors import access, generator
from outboard.torch._tensors.tensor import RemoteTensor, empty, view_of

Operand: TypeAlias = RemoteTensor | bool | int | float | torch.SymFloat | torch.SymInt


class Recipe(NamedTuple):
    """Operands are named by position. The random generator's state is one more, after the rest."""

    fragment: Fragment
    reads: list[int]  # These operands are the fragment's first inputs,
    constants: list[Value]  # and these values are the rest.
    writes: list[int]  # Its first outputs go to these operands, and the rest to new tensors.
    results: list[Layout | int | None]  # Each is a new tensor, an operand, or None.
    collect: Callable[[list[Any]], Any]  # It gives the results the form that the operator returns.

    def follow(self, operands: list[Any]) -> Any:
        fragment, reads, constants, writes, results, collect = self
        if reads and reads[-1] == len(operands):
            operands.append(generator.state())
        inputs = []
        for position in reads:
            if isinstance(x := operands[position], RemoteTensor):
                inputs.append(access.read(x))
            else:
                inputs.append(x.node.value if isinstance(x, SYMBOLIC) else x)
        inputs += constants
        values = iter(record.add(fragment, inputs))
        for position in writes:
            access.write(operands[position], next(values))
        tensors: list[Any] = []
        for result in results:
            if isinstance(result, Layout):
                (storage := Storage(result)).assign(next(values))
                tensors.append(view_of(storage, result))
            else:
                tensors.append(None if result is None else operands[result])
        return collect(tensors)


def make(
    name: str, lower: Callable[[list[Any]], Any], operands: Sequence[Operand], metas: Any
) -> Recipe:
    """Call `lower` on stand-ins for the operands. If it gives NotImplemented, so does this.

    `metas` are the results as meta tensors, or None if only the lowering can tell.
    """
    with record.nested() as inner, assigned(expected, metas):
        stand_ins: list[Any] = [_stand_in(x) for x in [*operands, generator.state()]]
        before = list(map(_value_of, stand_ins))
        with generator.replaced_by(stand_ins[-1]):
            if (returned := lower(stand_ins[:-1])) is NotImplemented:
                return returned
        metas = returned if metas is None else metas
        writes = [k for k, x in enumerate(stand_ins) if _value_of(x) is not before[k]]
        outputs = [_value_of(stand_ins[k]) for k in writes]
        results: list[Layout | int | None] = []
        for result, meta in zip(_listed(returned), _listed(metas), strict=True):
            if result is None or meta is None:
                results.append(None)
            elif same := [k for k, x in enumerate(stand_ins) if x is result and k in writes]:
                results += same
            else:
                results.append(_layout_for(meta))
                outputs.append(as_expected(name, result, meta))
    used = {*Outline(inner.instructions).inputs, *outputs}
    reads = [k for k, value in enumerate(before) if value in used]
    fragment, inputs = fuse(name, inner.instructions, outputs, [before[k] for k in reads])
    collect = list if isinstance(metas, list) else tuple if isinstance(metas, tuple) else _ONLY
    return Recipe(fragment, reads, inputs[len(reads) :], writes, results, collect)


_ONLY: Any = itemgetter(0)


def as_expected(name: str, result: Value | RemoteTensor, meta: torch.Tensor) -> Value:
    if isinstance(result, Value):
        return result
    assert result.shape == meta.shape, f"{name} gave {result.shape} for {meta.shape}"
    return access.read(result.to(meta.dtype))


def _stand_in(operand: Operand) -> RemoteTensor | Number:
    if isinstance(operand, SYMBOLIC):
        return Number(Value(), operand.node.kind(1))
    if not isinstance(operand, RemoteTensor):
        return Number(Value(), operand)
    tensor = empty(Layout.contiguous(operand.dtype, operand._layout.shape))
    access.write(tensor, Value())
    return tensor


def _value_of(stand_in: RemoteTensor | Number) -> Value:
    return stand_in.value if isinstance(stand_in, Number) else access.read(stand_in)


def _layout_for(meta: torch.Tensor) -> Layout:
    dtypes.to_numpy(meta.dtype)  # This refuses a dtype that the server lacks.
    layout = Layout.of(meta)
    return layout if layout.is_dense else Layout.contiguous(layout.dtype, layout.shape)


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]
