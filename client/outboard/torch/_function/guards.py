"""Checks that a call finds what its recording found. They are quick for thousands of values."""

import copy
import itertools
import operator
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from outboard._src.tracing.guards import is_same
from outboard.torch._function.capture import Formula
from outboard.torch._lazy import lines
from outboard.torch._tensors.tensor import RemoteTensor


class Guard(Protocol):
    @property
    def name(self) -> str:
        """What it watches. If it fails, this is the part that has changed."""

    def holds(self) -> bool: ...

    def may_hold_again(self) -> bool: ...


placement = operator.attrgetter("_storage", "_layout", "_offset")
_requires_grad = operator.attrgetter("requires_grad")
_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def flags_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return a copy of what decides how autograd treats a tensor."""
    return tensor.requires_grad, tuple(map(copy.copy, _hooks(tensor)))


class TensorsGuard:
    """The device's tensors from outside the step must keep their storages, flags and hooks."""

    name = "a tensor's storage, requires_grad or hooks"

    def __init__(self, tensors: Sequence[RemoteTensor], flags: list[Any]) -> None:
        self._tensors = tensors
        self._placements = list(map(placement, tensors))
        self._requires_grad = [requires_grad for requires_grad, _ in flags]
        # No other tensor's hooks can run.
        self._trained = list(itertools.compress(tensors, self._requires_grad))
        self._hooks = [hooks for requires_grad, hooks in flags if requires_grad]

    def holds(self) -> bool:
        try:
            placements = list(map(placement, self._tensors))
        except AttributeError:  # A parameter has moved to another device.
            return False
        with torch._C.DisableTorchFunctionSubclass():  # Each attribute would first look for that.
            return (
                placements == self._placements
                and list(map(_requires_grad, self._tensors)) == self._requires_grad
                and list(map(_hooks, self._trained)) == self._hooks
            )

    def may_hold_again(self) -> bool:
        """Whether the storages are still the same. A flag or a hook often changes back."""
        storages = [getattr(tensor, "_storage", None) for tensor in self._tensors]
        return storages == [storage for storage, _, _ in self._placements]


class CpuTensorGuard:
    """A CPU tensor must keep its contents. Its version would miss a change through NumPy."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.name = f"the CPU tensor that is used at {lines.current()}"
        self._tensor = tensor
        self._kind = tensor.dtype, tensor.shape
        self._seen = _bytes_of(tensor).clone()

    def holds(self) -> bool:
        tensor = self._tensor
        is_alike = tensor.is_cpu and (tensor.dtype, tensor.shape) == self._kind
        return is_alike and torch.equal(_bytes_of(tensor), self._seen)

    may_hold_again = holds


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


class Watched(NamedTuple):
    """A dict, a list or a set."""

    name: str  # The name of a dict of attributes ends with a dot.
    container: Any
    seen: Any  # a copy

    def name_of(self, key: Any) -> str:
        if self.name.endswith("."):
            return f"{self.name}{key}"
        return f"{self.name}[{key!r}]" if isinstance(key, str | int) else self.name


class _Except:
    """A dict's present values, except those of some keys."""

    def __init__(self, items: Mapping[Any, Any], keys: Collection[Hashable]) -> None:
        self._items, self._keys = items, keys

    def __iter__(self) -> Iterator[Any]:
        return iter([value for key, value in self._items.items() if key not in self._keys])

    def __len__(self) -> int:
        return len(self._items) - sum(key in self._items for key in self._keys)


class ContentsGuard:
    """Containers must hold what they did, except under the keys given for a dict's id."""

    def __init__(self, watched: Iterable[Watched], skipped: Mapping[int, Collection[Any]]) -> None:
        self._watched, self._skipped = list(watched), skipped
        self._views = [self._values(x.container, x) for x in self._watched]
        self._filled = [view for view in self._views if len(view)]
        seen = [self._values(x.seen, x) for x in self._watched]
        self._sizes, self._seen = list(map(len, seen)), list(itertools.chain(*seen))
        # A dict of data may get other keys for the same values.
        data = [x for x in self._watched if isinstance(x.seen, dict) and not x.name.endswith(".")]
        self._keyed = [x.container for x in data if x.seen and id(x.container) not in skipped]
        self._keys = list(itertools.chain(*self._keyed))

    @property
    def name(self) -> str:
        for watched, view in zip(self._watched, self._views, strict=True):
            _, now, seen = watched
            if not is_same(tuple(view), tuple(self._values(seen, watched))):
                keys = now | seen if isinstance(now, dict) else ()
                keys = [key for key in keys if key not in self._skipped.get(id(now), ())]
                changed = [key for key in keys if not is_same(now.get(key), seen.get(key))]
                return watched.name_of(changed[0]) if changed else watched.name
        return "a dict's keys"

    def holds(self) -> bool:
        if list(map(len, self._views)) != self._sizes:
            return False
        return _are_same(self._filled, self._seen) and _are_same(self._keyed, self._keys)

    def may_hold_again(self) -> bool:
        """Whether no tensor or module has been replaced."""
        now = set(map(id, itertools.chain.from_iterable(self._views)))
        return all(
            id(x) in now for x in self._seen if isinstance(x, torch.Tensor | torch.nn.Module)
        )

    def _values(self, container: Any, watched: Watched) -> Any:
        if keys := self._skipped.get(id(watched.container)):
            return _Except(container, keys)
        return container.values() if isinstance(container, dict) else container


def _are_same(containers: Iterable[Iterable[Any]], seen: list[Any]) -> bool:
    now = list(itertools.chain.from_iterable(containers))
    return all(map(operator.is_, now, seen)) or all(map(is_same, now, seen))


class Condition(NamedTuple):
    """A formula of a call's numbers must give what it did."""

    formula: Formula
    expected: Any
    line: lines.Line

    def holds(self, inputs: Sequence[Any]) -> bool:
        try:
            return is_same(self.formula(inputs), self.expected)
        except (ArithmeticError, ValueError):  # The step's own code is to raise this.
            return False

    def positions(self, inputs: Sequence[Any]) -> Collection[int]:
        """Return the positions of the inputs on which it depends."""
        self.formula(noting := _Noting(inputs))
        return noting.positions


class _Noting(list[Any]):
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__(inputs)
        self.positions: set[int] = set()

    def __getitem__(self, position: Any) -> Any:
        self.positions.add(position)
        return super().__getitem__(position)
