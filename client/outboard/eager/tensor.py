"""Eager tensors: values that the server holds, with PyTorch's way of asking for gradients."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from outboard import modes, ops, wire
from outboard.eager import history
from outboard.eager.history import Leaf, Record, Result
from outboard.errors import AutogradError, DtypeError, InvalidArgumentError, ShapeError, quoted
from outboard.graph import Node
from outboard.tensor import Tensor
from outboard.tracing.source import user_line
from outboard.tracing.trace import Trace, current_trace
from outboard.transport.remote import RemoteWorkspace
from outboard.transport.session import Held

if TYPE_CHECKING:
    from outboard.eager.executor import Executor


def _in_place(combine: Callable[[Any, Any], Any]) -> Callable[[EagerTensor, Any], Tensor]:
    def update(self: EagerTensor, other: Any) -> Tensor:
        result = combine(self, other)
        return result if current_trace() else self._become(result)

    return update


class EagerTensor(Tensor):
    __slots__ = ("__weakref__", "_executor", "_held", "_source", "grad")

    def __init__(self, executor: Executor, held: Held, source: Result | None = None) -> None:
        self._executor = executor
        self._held = held
        self._source: Result | Leaf | None = source
        self.grad = None

    @property
    def requires_grad(self) -> bool:
        return self._source is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        self.requires_grad_(required)

    @property
    def is_leaf(self) -> bool:
        return not isinstance(self._source, Result)

    def requires_grad_(self, required: bool = True, *, blob: str | None = None) -> Self:
        if required and self.dtype.kind in "biu":
            raise DtypeError(f"only floats have gradients, not {self.dtype}")
        if not required and not self.is_leaf:
            raise AutogradError("only a leaf can stop requiring a gradient; use detach()")
        if required != self.requires_grad:
            self._source = Leaf(self._held, weakref.ref(self), blob) if required else None
        return self

    def detach(self) -> Tensor:
        return super().detach() if current_trace() else EagerTensor(self._executor, self._held)

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> None:
        leaves = [leaf for leaf in self.leaves() if leaf.tensor() is not None]
        with modes.no_grad():
            for leaf, part in zip(leaves, self.gradients_by(leaves, gradient), strict=True):
                tensor = leaf.tensor()
                if tensor is not None and tensor.requires_grad:
                    tensor.grad = part if tensor.grad is None else tensor.grad + part
        if not retain_graph:
            history.free(self._source)

    def leaves(self) -> list[Leaf]:
        if not self.requires_grad:
            raise AutogradError(
                "this tensor depends on none that requires a gradient, or was made under no_grad()"
            )
        return history.leaves_behind(self._source)

    def gradients_by(self, leaves: list[Leaf], seed: Any = None) -> list[EagerTensor]:
        settings = {"targets": 1, "scalar_targets": True}
        node = Node("outboard", "Gradient", [], [""] * len(leaves), settings, user_line())
        request = Record(node, [self._source, self._executor.source_of(seed), *leaves])
        return [EagerTensor(self._executor, held) for held in self._executor.differentiate(request)]

    def require_workspace(self, remote: RemoteWorkspace) -> None:
        ours = self._executor.remote
        if ours is not remote and not ours.is_same(remote):
            raise InvalidArgumentError(
                f"at {user_line()}: a tensor of the workspace {quoted(ours.name)} cannot be used "
                f"in {quoted(remote.name)}; copy it with ws.tensor(np.asarray(x))"
            )

    def numpy(self) -> np.ndarray:
        return self._executor.fetch(self._held)

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number")
        return self.numpy().item()

    def __repr__(self) -> str:
        """As NumPy prints it. Of a large tensor, only the corners that are shown are fetched."""
        options = np.get_printoptions()
        is_large, edge = self.size > options["threshold"], options["edgeitems"]
        shown: Any = self.detach()
        for axis, extent in enumerate(self.shape):
            if is_large and extent > 2 * edge + 1:
                shown = ops.take(shown, np.r_[: edge + 1, -edge:0], axis)
        text = np.array2string(
            shown.numpy(), separator=", ", prefix="Tensor(", threshold=0 if is_large else None
        )
        details = [f"shape={self.shape}"] * (is_large or not self.size) + [f"dtype={self.dtype}"]
        return (
            f"Tensor({', '.join([text, *details, *['requires_grad=True'] * self.requires_grad])})"
        )

    def __reduce__(self) -> Any:
        raise InvalidArgumentError(
            "an eager tensor lives on the server; copy np.asarray(x) instead"
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        if current_trace():
            return super().__setitem__(key, value)
        self._become(ops.scatter(self, key, value))

    __iadd__ = _in_place(operator.add)
    __isub__ = _in_place(operator.sub)
    __imul__ = _in_place(operator.mul)
    __itruediv__ = _in_place(operator.truediv)
    __ifloordiv__ = _in_place(operator.floordiv)
    __imod__ = _in_place(operator.mod)
    __ipow__ = _in_place(operator.pow)
    __iand__ = _in_place(operator.and_)
    __ior__ = _in_place(operator.or_)
    __ixor__ = _in_place(operator.xor)
    __ilshift__ = _in_place(operator.lshift)
    __irshift__ = _in_place(operator.rshift)

    def _become(self, new: Tensor) -> Self:
        """Take another value. Histories keep the old one, so their gradients stay right."""
        assert isinstance(new, EagerTensor)
        if new.shape != self.shape:
            raise ShapeError(f"an update in place cannot turn shape {self.shape} into {new.shape}")
        if new.dtype != self.dtype:
            if new.dtype.kind not in "biu" and self.dtype.kind in "biu":
                raise DtypeError(f"an update in place cannot store {new.dtype} in {self.dtype}")
            return self._become(new.astype(self.dtype))
        is_tracking = modes.current_modes.get().tracks_gradients
        if isinstance(self._source, Leaf):
            if is_tracking:
                raise AutogradError("update a leaf that requires a gradient under ob.no_grad()")
            self._held, self._source = new._held, Leaf(new._held, weakref.ref(self))
        elif self._source and not is_tracking:
            raise AutogradError("an update under no_grad() would cut this tensor's history")
        else:
            self._held, self._source = new._held, new._source
        return self

    def _spec(self, with_extents: bool = False) -> wire.TensorSpec:
        return self._held.spec

    def _name_in(self, trace: Trace) -> str:
        self.require_workspace(trace.remote)
        return trace.capture(self)
