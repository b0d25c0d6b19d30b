"""Tensors, which are handles to values on the server, and `apply`, which runs an operator."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, Protocol, Self, TypeVar

import numpy as np

from outboard._src.modes import assigned, current_modes
from outboard._src.tracing import lengths
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace, current_trace
from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol import wire
from outboard_protocol.errors import (
    DataDependentError,
    InvalidArgumentError,
    ShapeError,
    TracingError,
    escaped,
)

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Tensor:
    """A value on the server: traced inside a function, and eager outside one.

    Only an eager tensor has a value to fetch, changes in place or supports `backward`.
    """

    __slots__ = ()

    grad: Tensor | None  # For a leaf, `backward` accumulates the gradients here.
    requires_grad: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec().shape

    @property
    def dtype(self) -> np.dtype:
        return self._spec().dtype

    @property
    def ndim(self) -> int:
        return len(self._spec().shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    def __len__(self) -> int:
        if not (shape := self.shape):
            raise ShapeError(f"len() at {user_line()}: a scalar has no length")
        return operator.index(shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def requires_grad_(self, required: bool = True) -> Self:
        """Make an eager tensor a source of gradients. A traced tensor always is one."""
        return self

    def detach(self) -> Tensor:
        return apply("outboard.StopGradient", self)

    @property
    def is_leaf(self) -> bool:
        """Whether the tensor has no history, so that `backward` stops here."""
        raise _use_grad()

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradient, or that of `sum(self * gradient)`, to each leaf's `grad`."""
        raise _use_grad()

    def numpy(self) -> np.ndarray:
        """Fetch the value, as a new array."""
        raise _has_no_value()

    def item(self) -> Any:
        """Fetch the only element, as a Python number."""
        raise _has_no_value()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    @property
    def _lengths(self) -> tuple[int, ...]:
        """The shape for our own code, which any length may vary in, even in the first trace."""
        return self.shape

    def _spec(self, fixed: Collection[int] = ()) -> wire.TensorSpec:
        """Return the present spec. A trace will keep to its lengths only on the fixed axes."""
        raise NotImplementedError

    def _name_in(self, trace: Trace) -> str:
        raise NotImplementedError

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TracingError(
            f"at {user_line()}: a function can change only a blob in place, as in "
            "ws[name][key] = y; for another tensor, use ob.scatter"
        )

    def _update(self, result: Tensor, is_stored_back: bool = False) -> Tensor:
        """Return what `x += y` binds to `x`. In a function, that is a new tensor."""
        trace = current_trace()
        assert trace, "only an eager tensor has a result outside a function"
        trace.note_update(self._name_in(trace), result._name_in(trace))
        return result

    def copy(self) -> Tensor:
        """Return a tensor that changes independently of this one. Gradients flow through it."""
        return apply("Identity", self)

    def ravel(self) -> Tensor:
        return self.reshape(-1)

    def flatten(self) -> Tensor:
        return self.copy().ravel()

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    __pos__ = copy

    # The other methods are operations, and operations are built on this class. So they are only
    # declared here, and methods.py attaches them, as JAX does for its arrays.
    if TYPE_CHECKING:
        # fmt: off
        def _method(self, *args: Any, **kwargs: Any) -> Tensor: ...
        def _unary(self) -> Tensor: ...
        def _binary(self, other: Any, /) -> Tensor: ...
        def __eq__(self, other: Any, /) -> Any: ...
        def __ne__(self, other: Any, /) -> Any: ...
        def __hash__(self) -> int: ...
        def __round__(self, decimals: int = 0) -> Tensor: ...
        def astype(self, dtype: Any) -> Tensor: ...
        def nonzero(self) -> tuple[Tensor, ...]: ...
        def reshape(self, *shape: Any, order: str = "C") -> Tensor: ...
        def squeeze(self, axis: int | Sequence[int] | None = None) -> Tensor: ...
        def swapaxes(self, axis1: int, axis2: int) -> Tensor: ...
        def transpose(self, *axes: Any) -> Tensor: ...
        # fmt: on
        all = any = argmax = argmin = argsort = clip = cumprod = cumsum = diagonal = dot = _method
        max = mean = min = prod = repeat = round = std = sum = take = trace = var = _method
        __abs__ = __invert__ = __neg__ = _unary
        __getitem__ = __lt__ = __le__ = __gt__ = __ge__ = __matmul__ = __rmatmul__ = _binary
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _binary
        __rpow__ = __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _binary
        __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _binary
        __ipow__ = __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _binary


class TracedTensor(Tensor):
    """A name in the graph that a function is being traced into."""

    __slots__ = ("_name", "_trace")

    def __init__(self, trace: Trace, name: str) -> None:
        self._trace = trace
        self._name = name

    def __repr__(self) -> str:
        return f"<traced Tensor {escaped(self._name)}>"

    def _lacks_history(self, *_: Any) -> NoReturn:
        raise _use_grad()

    grad = requires_grad = property(_lacks_history, _lacks_history)

    @property
    def shape(self) -> tuple[int, ...]:
        return lengths.read_shape(self._trace, self._name)

    @property
    def _lengths(self) -> tuple[int, ...]:
        return lengths.lengths_of(self._trace, self._name)

    def _spec(self, fixed: Collection[int] = ()) -> wire.TensorSpec:
        return self._trace.assume_spec(self._name, fixed)

    def _name_in(self, trace: Trace) -> str:
        if self._trace is not trace:
            raise TracingError(
                f"at {user_line()}: this tensor belongs to another traced function; pass values "
                "between functions as arguments, results or blobs"
            )
        trace.require_in_scope(self._name)
        return self._name


def _has_no_value() -> TracingError:
    return TracingError(
        f"at {user_line()}: a traced tensor has no value yet, so it cannot decide a Python "
        "`if` or `while`, or become a number or an array; use ob.cond, ob.while_loop or "
        "ob.where, or return it from the function"
    )


def _use_grad() -> TracingError:
    return TracingError(f"at {user_line()}: inside a function, use ob.grad(loss, sources)")


class Executor(Protocol):
    """Runs operators outside a trace, in one workspace. The package `eager` implements it."""

    remote: RemoteWorkspace

    def apply(
        self,
        domain: str,
        operator: str,
        operands: Sequence[Any],
        attributes: Mapping[str, Any],
        count: int,
    ) -> list[Tensor]: ...

    def operands_for(self, trace: Trace) -> list[Tensor]: ...


# The executors of the enclosing `with ws:` blocks, the innermost last.
entered_executors: ContextVar[tuple[Executor, ...]] = ContextVar("executors", default=())


def entered(executor: Executor) -> contextlib.AbstractContextManager[None]:
    return assigned(entered_executors, (*entered_executors.get(), executor))


def operation(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Decorate a function of several operators, so that all run where its eager argument lives."""

    @functools.wraps(function)
    def located(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        tensor = None if current_trace() else first_tensor([*args, *kwargs.values()])
        with contextlib.nullcontext() if tensor is None else entered(executor_for([tensor])):
            return function(*args, **kwargs)

    return located


def random_operation(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Like `operation`, but within `with ws:` it draws from that workspace's random stream.

    Its argument is often data from another workspace, which the user does not seed.
    """
    beside_argument = operation(function)

    @functools.wraps(function)
    def located(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return (function if entered_executors.get() else beside_argument)(*args, **kwargs)

    return located


def first_tensor(values: Sequence[Any]) -> Tensor | None:
    """Return the first tensor among the values, looking into nested lists and tuples too."""
    for value in values:
        found = first_tensor(value) if isinstance(value, list | tuple) else value
        if isinstance(found, Tensor):
            return found
    return None


def stacked(operand: Any) -> Any:
    """Stack a list that holds tensors. NumPy would fetch them, and so cut their gradients."""
    holds_tensors = isinstance(operand, list | tuple) and first_tensor(operand) is not None
    return stack(operand) if holds_tensors else operand


@operation
def stack(items: Sequence[Any]) -> Tensor:
    return apply("Concat", *[apply("Unsqueeze", x, np.zeros(1, np.int64)) for x in items], axis=0)


def name_in(trace: Trace, operand: Any) -> str:
    """Return the graph's name for a tensor, a number or an array, and "" for None."""
    operand = stacked(operand)
    if isinstance(operand, Tensor) or lengths.is_varying(operand):
        return operand._name_in(trace)
    return "" if operand is None else trace.literal(operand)


def learn_specs(values: Iterable[Any]) -> None:
    """Ask the server about all the traced tensors among these values in one round trip."""
    if trace := current_trace():
        names = [name_in(trace, x) for x in values if isinstance(x, TracedTensor)]
        with contextlib.suppress(DataDependentError):
            trace.specs.of_all(names)


def apply_many(operator: str, count: int, *operands: Any, **attributes: Any) -> list[Tensor]:
    """Apply an operator with `count` outputs. It is ONNX's, unless named as in "outboard.Index"."""
    domain, _, name = operator.rpartition(".")
    trace = current_trace()
    for setting, value in attributes.items():
        if isinstance(value, Tensor):
            raise TracingError(
                f"at {user_line()}: {setting} must be a Python value, and a float argument of a "
                "function is a tensor; take it from the enclosing scope instead"
            )
        attributes[setting] = lengths.plain(value)
    if trace is None:
        operands = tuple(map(stacked, operands))
        return executor_for(operands).apply(domain or "onnx", name, operands, attributes, count)
    inputs = [name_in(trace, operand) for operand in operands]
    outputs = trace.add_node(domain or "onnx", name, inputs, attributes, count)
    if not current_modes.get().tracks_gradients:
        outputs = [
            trace.add_node("outboard", "StopGradient", [output], {})[0] for output in outputs
        ]
        trace.made_without_gradients.update(outputs)
    return [TracedTensor(trace, output) for output in outputs]


def apply(operator: str, *operands: Any, **attributes: Any) -> Tensor:
    return apply_many(operator, 1, *operands, **attributes)[0]


def executor_for(operands: Sequence[Any]) -> Executor:
    """Return the executor of the tensor that weighs most, or else of the innermost `with ws:`.

    Where workspaces meet, the work belongs with what is being trained, and not with the data.
    """
    if tensors := [operand for operand in operands if isinstance(operand, Tensor)]:
        if not all(hasattr(tensor, "_executor") for tensor in tensors):
            raise TracingError(f"at {user_line()}: a traced tensor exists only in its function")
        eager: list[Any] = tensors
        return max(eager, key=lambda x: (x.requires_grad, not x.blob))._executor
    if not entered_executors.get():
        raise InvalidArgumentError(
            f"at {user_line()}: no operand is a tensor, so it is not clear where to run this; "
            "put it inside `with ws:`, or make a tensor with ws.tensor(array)"
        )
    return entered_executors.get()[-1]
