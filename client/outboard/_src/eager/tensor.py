"""Eager tensors, whose gradients work as PyTorch's do, and the executor that makes them."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from inspect import getattr_static
from types import FrameType
from typing import Any, Self

import numpy as np

from outboard._src import modes, ops
from outboard._src.eager import fetching, history, instructions
from outboard._src.eager.history import Fed, Leaf, Record, Result, Source
from outboard._src.eager.runner import Runner
from outboard._src.ops.shapes import encode_key
from outboard._src.temporaries import is_temporary
from outboard._src.tensor import Tensor, stacked
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace, current_trace
from outboard._src.tracing.updates import Updates, eager_updates
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.session import Held
from outboard_protocol import wire
from outboard_protocol.errors import (
    AutogradError,
    DtypeError,
    InvalidArgumentError,
    NotFoundError,
    ShapeError,
    TracingError,
    UnavailableError,
    quoted,
)
from outboard_protocol.graph import Input, Node


class EagerTensor(Tensor):
    __slots__ = (
        "__weakref__", "_bases", "_body", "_executor", "_source", "_value", "blob", "grad",
        "untracked_blobs",
    )  # fmt: skip

    def __init__(
        self, executor: Executor, held: Held, source: Result | None = None, blob: str | None = None
    ) -> None:
        self._executor = executor
        self._value = held
        self._source: Result | Leaf | None = source
        self._bases: tuple[weakref.ref[EagerTensor], ...] = ()  # In NumPy, it is a view of these.
        self._body = eager_updates.get()  # This stands for the function call that made it, if any.
        self.blob = blob  # The tensor is this blob's value, or a part of that.
        # It depends on these blobs through a function's call, of which there is no history.
        self.untracked_blobs: frozenset[str] = frozenset()
        self.grad = None

    @property
    def _held(self) -> Held:
        """The value. Reading it counts as a use, so the update that made it is not lost."""
        if self._body:
            self._body.note_use(self._value)
        return self._value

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
        if current_trace():
            return super().detach()
        return EagerTensor(self._executor, self._held).note_view_of(self)

    def note_view_of(self, base: EagerTensor) -> Self:
        """Remember that in NumPy or PyTorch, an update of this tensor would change `base` too."""
        self._bases = (weakref.ref(base), *(ref for ref in base._bases if ref() is not None))
        self.blob = base.blob
        return self

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> None:
        leaves = [leaf for leaf in self.leaves() if leaf.tensor() is not None]
        with modes.no_grad():
            for leaf, part in zip(leaves, self.gradients_by(leaves, gradient), strict=True):
                tensor = leaf.tensor()
                if isinstance(tensor, EagerTensor) and tensor.requires_grad:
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
        gradients = self._executor.runner.differentiate(request)
        return [EagerTensor(self._executor, held) for held in gradients]

    def require_usable_in(self, remote: RemoteWorkspace) -> None:
        """Raise unless the same user holds the tensor on the same server, in any workspace."""
        ours, theirs = self._executor.remote.connection, remote.connection
        if ours is not theirs and (ours.address != theirs.address or ours.user != theirs.user):
            raise InvalidArgumentError(
                f"at {user_line()}: a tensor of another server or user cannot be used in "
                f"{quoted(remote.name)}; copy it with ws.tensor(x)"
            )

    def numpy(self) -> np.ndarray:
        fetching.refuse_write_to_copy(sys._getframe(1))
        return self._executor.runner.fetch(self._held)

    def tolist(self) -> Any:
        fetching.refuse_write_to_copy(sys._getframe(1))
        return super().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor is on the server, so an array of it is always a copy")
        self._require_explicit_fetch(caller := sys._getframe(1))
        fetching.refuse_write_to_copy(caller)
        return np.asarray(self._executor.runner.fetch(self._held), dtype)

    def __float__(self) -> float:
        self._require_explicit_fetch(sys._getframe(1), as_number=True)
        return float(self.item())

    def _require_explicit_fetch(self, caller: FrameType, as_number: bool = False) -> None:
        if self.requires_grad and modes.current_modes.get().tracks_gradients:
            fetching.require_explicit_fetch(self, caller, as_number)

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number")
        return self._executor.runner.fetch(self._held).item()

    def __repr__(self) -> str:
        """Format the tensor as NumPy would. Of a large one, only the corners are fetched."""
        options = np.get_printoptions()
        is_large, edge = self.size > options["threshold"], options["edgeitems"]
        shown: Any = self.detach()
        try:
            for axis, extent in enumerate(self.shape):
                if is_large and extent > 2 * edge + 1:
                    shown = ops.take(shown, np.r_[: edge + 1, -edge:0], axis)
            array = shown.numpy()
        except (NotFoundError, UnavailableError) as error:  # Debuggers call this at any time.
            return f"<Tensor {self.dtype}{list(self.shape)}: {error}>"
        threshold = 0 if is_large else None
        text = np.array2string(array, separator=", ", prefix="Tensor(", threshold=threshold)
        shape = f", shape={self.shape}" if is_large or not self.size else ""
        tracked = ", requires_grad=True" if self.requires_grad else ""
        return f"Tensor({text}{shape}, dtype={self.dtype}{tracked})"

    def __reduce__(self) -> Any:
        raise InvalidArgumentError("an eager tensor lives on the server; copy x.numpy() instead")

    def __setitem__(self, key: Any, value: Any) -> None:
        if current_trace():
            return super().__setitem__(key, value)
        if is_temporary(self):
            if self.blob and not self._bases:  # The statement is `ws[name][key] = y`.
                del self._value, self._source  # While these hold the old value, a write must copy.
                return self._executor.write_blob(self.blob, key, value)
            raise InvalidArgumentError(
                f"at {user_line()}: this would change only a temporary copy; write x[0, 1] = y "
                "for x[0][1] = y"
            )
        self._refuse_if_copy(sys._getframe(1))
        self._become(ops.scatter(self, key, value))

    def _update(self, result: Tensor, is_stored_back: bool = False) -> Tensor:
        if current_trace():
            return super()._update(result)
        # Even in a function, a step of gradient descent on a leaf is meant for that very leaf.
        is_step = isinstance(self._source, Leaf) and not modes.current_modes.get().tracks_gradients
        if (body := eager_updates.get()) and (self.blob or not is_step):
            self._note_update(body, result)
            return result
        if not is_stored_back:
            self._refuse_if_copy(sys._getframe(2))
        return self._become(result)

    def _note_update(self, body: Updates, result: Tensor) -> None:
        """Mirror `Trace.note_update`, so that a body means the same when it runs eagerly."""
        assert isinstance(result, EagerTensor)
        if self.blob and not self._bases:
            body.note_blob(self.blob)
        elif self._bases or (self._body is not body and self._value not in body.scalar_arguments):
            body.note_tensor(result._value)

    def _refuse_if_copy(self, caller: FrameType) -> None:
        """Refuse an update that is likely meant for what this tensor was taken from."""
        if self.blob and not self._will_be_stored(caller):
            raise InvalidArgumentError(
                f"at {user_line()}: this would change only a copy of the blob {quoted(self.blob)}; "
                "write ws[name] -= y or ws[name][key] = y to change the "
                "blob, or update a .copy() to leave it"
            )
        if any(ref() is not None for ref in self._bases):
            raise InvalidArgumentError(
                f"at {user_line()}: this tensor was taken from another, which an update in place "
                "would not change as it does in NumPy; update that one, or a .copy() of this one"
            )

    def _will_be_stored(self, caller: FrameType) -> bool:
        """Whether the caller goes on to `ws[name] = x`, so that its update is not lost."""
        containers = instructions.containers_of(self, caller)
        return any(
            getattr_static(c, "_executor", None) is self._executor and not isinstance(c, Tensor)
            for c in containers
        )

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
                raise AutogradError(
                    f"at {user_line()}: update a leaf that requires a gradient under ob.no_grad()"
                )
            self._value, self._source = new._held, Leaf(new._held, weakref.ref(self))
        elif self._source and not is_tracking:
            raise AutogradError("an update under no_grad() would cut this tensor's history")
        else:
            self._value, self._source = new._held, new._source
            self.untracked_blobs = new.untracked_blobs
        return self

    def _spec(self, fixed: Collection[int] = ()) -> wire.TensorSpec:
        return self._value.spec

    def _name_in(self, trace: Trace) -> str:
        self.require_usable_in(trace.remote)
        return trace.capture(self, self._held.spec)


class Executor:
    """Runs each operation at once, and records it if a gradient may follow."""

    def __init__(self, remote: RemoteWorkspace) -> None:
        self.remote = remote
        self.runner = Runner(remote)

    def apply(
        self,
        domain: str,
        operator: str,
        operands: Sequence[Any],
        attributes: Mapping[str, Any],
        count: int,
    ) -> list[Tensor]:
        current = modes.current_modes.get()
        sources = [self.source_of(operand) for operand in operands]
        is_tracked = any(isinstance(source, Result | Leaf) for source in sources)
        is_tracked &= current.tracks_gradients and operator != "StopGradient"
        if is_tracked:
            sources = [Fed(s.array.copy(), s.weak) if isinstance(s, Fed) else s for s in sources]
            if operator == "Call" and not attributes.get("takes_draw"):
                # The draw becomes an operand, so that a replay gets the same random numbers.
                (draw,) = self.apply("outboard", "Draw", [], {}, 1)
                attributes = {**attributes, "takes_draw": True}
                return self.apply(domain, operator, [*operands, draw], attributes, count)

        node = Node(domain, operator, [], [""] * count, attributes, user_line(), current.autocast)
        record = Record(node, sources)
        if operator == "Gradient":
            outputs = self.runner.differentiate(record)
        elif attributes.get("aliases"):
            outputs = self.runner.replay(record)
        else:
            values = [getattr(o, "_held", s) for o, s in zip(operands, sources, strict=True)]
            outputs = self.runner.run_node(node, values)
        results = []
        for k, held in enumerate(outputs):
            has_history = is_tracked and held.spec.dtype.kind not in "biu"
            results.append(EagerTensor(self, held, Result(record, k) if has_history else None))
        if operator not in ("StopGradient", "Gradient"):
            note_untracked_blobs(results, operands)
        if node.is_view_in_numpy and isinstance(operands[0], EagerTensor):
            for result in results:
                if result.ndim:  # NumPy copies a single element.
                    result.note_view_of(operands[0])
        return list(results)

    def read_blobs(self, blobs: Sequence[str], parameters: Collection[str]) -> dict[str, Tensor]:
        values = self.runner.read_blobs(blobs) if blobs else []
        return {
            blob: EagerTensor(self, held, blob=blob).requires_grad_(blob in parameters, blob=blob)
            for blob, held in zip(blobs, values, strict=True)
        }

    def operands_for(self, trace: Trace) -> list[Tensor]:
        """Return what an ended trace has captured, so that its graph can be an eager operation.

        The blobs that it reads become inputs too, so a later gradient sees their present values.
        """
        graph, reads = trace.graph, trace.block.blobs_at_start
        trace.refuse_lost_updates(graph.outputs)
        names = set(reads.values())
        graph.nodes = [node for node in graph.nodes if names.isdisjoint(node.outputs)]
        graph.inputs += map(Input, reads.values())
        return [*trace.captured, *self.read_blobs(list(reads), trace.parameters).values()]

    def assign_blob(self, blob: str, value: Any) -> None:
        self._store(Node("outboard", "Assign", [], [wire.BLOB_PREFIX + blob], {}), [value])
        if body := eager_updates.get():
            body.note_assignment(blob)

    def write_blob(self, blob: str, key: Any, value: Any) -> None:
        (parts, tensors), name = encode_key(key), wire.BLOB_PREFIX + blob
        node = Node("outboard", "Scatter", [name], [name], {"key": parts}, user_line())
        self._store(node, [value, *tensors])

    def _store(self, node: Node, operands: Sequence[Any]) -> None:
        operands = list(map(stacked, operands))
        sources = list(map(self.source_of, operands))  # This refuses another server's tensor.
        values = [getattr(o, "_held", s) for o, s in zip(operands, sources, strict=True)]
        self.runner.run_node(node, values, count=0)

    def source_of(self, operand: Any) -> Source:
        if operand is None:
            return None
        if not isinstance(operand, Tensor):
            return Fed(*wire.as_operand(operand))
        if not isinstance(operand, EagerTensor):
            raise TracingError(f"at {user_line()}: a traced tensor exists only in its function")
        operand.require_usable_in(self.remote)
        return operand._source or operand._held


def note_untracked_blobs(
    results: Iterable[EagerTensor], operands: Iterable[Any], blobs: frozenset[str] = frozenset()
) -> None:
    """Let an optimizer see that a loss depends on a parameter whose gradient it cannot have."""
    for operand in operands:
        if isinstance(operand, EagerTensor) and operand.untracked_blobs:
            blobs |= operand.untracked_blobs
    if blobs and modes.current_modes.get().tracks_gradients:
        for result in results:
            if result.dtype.kind not in "biu":
                result.untracked_blobs = blobs
