"""Operators that are recorded by a recipe. A warm call costs a key, a lookup and an instruction."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload

from outboard._src.transport import interruptions
from outboard.torch._dispatch import metas, overflow, recipes
from outboard.torch._dispatch.memos import Memo
from outboard.torch._dispatch.metas import SYMBOLIC
from outboard.torch._dispatch.recipes import Operand, Recipe
from outboard.torch._lazy import lines
from outboard.torch._lazy.fragments import Unsigned
from outboard.torch._lazy.record import NeedsContents
from outboard.torch._ops.lowering import Lowering, unsupported
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import DEVICE, RemoteTensor

_NUMBERS = frozenset({bool, int, float})
_NUMERIC_TYPES = frozenset({"number", "Optional[number]", "Tensor"})


class Lowered:
    def __init__(self, op: OpOverload, lowering: Lowering) -> None:
        self._op = op
        self._name = op.overloadpacket.__name__
        self._lower = lowering.function
        parameters = list(enumerate(op._schema.arguments))
        numeric = [(k, p.name) for k, p in parameters if str(p.type) in _NUMERIC_TYPES]
        # A call gives each argument in a place, which is a position or a name.
        self._takes_number = frozenset(itertools.chain(*numeric) if lowering.takes_numbers else ())
        self._is_written = frozenset(k for k, p in parameters if p.is_write)
        self._check_range = overflow.check_for(op)
        self._recipes = Memo()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key: list[Any] = [torch.get_default_dtype(), *kwargs]
        operands: list[Operand] = []
        for place, x in (*enumerate(args), *kwargs.items()) if kwargs else enumerate(args):
            if isinstance(x, RemoteTensor):
                key.append(x._layout)
                operands.append(x)
            elif type(x) in _NUMBERS and place in self._takes_number:
                operands.append(x if type(x) is not int or x < 2**63 else Unsigned(x))
                key.append(type(operands[-1]))
            elif isinstance(x, SYMBOLIC) and place in self._takes_number:
                key.append(x.node.kind)
                operands.append(x)
            else:
                key.append(self._key_of(x, place, operands))
        if (recipe := self._recipes.get(signature := tuple(key))) is None:
            try:
                recipe = self._make(operands, args, kwargs)
            except NeedsContents:  # PyTorch's decomposition reads a value, so it runs each time.
                return self._call_with(iter(operands), args, kwargs)
            numbers = () if recipe is NotImplemented else recipe.fragment.numbers
            self._recipes.remember(signature, recipe, len(operands) + len(numbers))
        if recipe is NotImplemented:
            return recipe
        if self._check_range:
            self._check_range(recipe, operands)
        return recipe.follow(operands)

    def _key_of(self, x: Any, place: object, operands: list[Operand]) -> Any:
        if isinstance(x, list | tuple):
            return tuple([self._key_of(item, place, operands) for item in x])
        if type(x) is complex:
            raise unsupported(self._name, "with a complex number")
        if not isinstance(x, torch.Tensor):
            return type(x := metas.plain(x)), x
        if not isinstance(x, RemoteTensor):
            x = self._brought_over(x, place)
        operands.append(x)
        return x._layout

    def _brought_over(self, x: torch.Tensor, place: object) -> RemoteTensor:
        """Return a CPU scalar on the device. PyTorch lets no other tensor mix with a device's."""
        if x.ndim or not x.is_cpu or place in self._is_written:
            raise RuntimeError(
                f"{self._name} at {lines.current()}: expected all tensors to be on the same "
                f"device, but found {DEVICE} and {x.device}"
            )
        return access.as_tensor(access.from_cpu(x), x.dtype, ())

    def _make(self, operands: list[Operand], args: Any, kwargs: Any) -> Recipe:
        try:
            results = metas.run(self._op, *self._examples(args, kwargs))
        except NotImplementedError:  # There is no meta kernel, or the shape depends on contents.
            results = None

        def lower(stand_ins: list[Any]) -> Any:
            return self._call_with(iter(stand_ins), args, kwargs)

        with interruptions.deferred():  # Ctrl-C could leave the recipe's record the current one.
            return recipes.make(self._name, lower, operands, results)

    def _examples(self, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments with any number in place of each symbolic operand."""

        def example(place: object, x: Any) -> Any:
            return x.node.kind(1) if isinstance(x, SYMBOLIC) and place in self._takes_number else x

        positional = list(itertools.starmap(example, enumerate(args)))
        return positional, {name: example(name, x) for name, x in kwargs.items()}

    def _call_with(self, operands: Iterator[Any], args: Any, kwargs: Any) -> Any:
        """Call the lowering with these operands in place of the call's own."""

        def replaced(x: Any, place: object) -> Any:
            if isinstance(x, list | tuple):
                return [replaced(item, None) for item in x]
            is_number = type(x) in _NUMBERS or isinstance(x, SYMBOLIC)
            is_operand = isinstance(x, torch.Tensor) or (is_number and place in self._takes_number)
            return next(operands) if is_operand else metas.plain(x)

        positional = [replaced(x, place) for place, x in enumerate(args)]
        return self._lower(*positional, **{name: replaced(x, name) for name, x in kwargs.items()})
