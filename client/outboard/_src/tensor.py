"""Tensors: handles to values on the server, with NumPy's operators and methods."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, ParamSpec, Protocol, Self, TypeVar

import numpy as np

import outboard._src.ops as ops
from outboard._src.eager.temporaries import is_temporary
from outboard._src.modes import current_modes
from outboard._src.tracing.source import user_line
from outboard._src.tracing.trace import Trace, current_trace
from outboard_protocol import wire
from outboard_protocol.errors import InvalidArgumentError, ShapeError, TracingError, escaped

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return getattr(ops, name)(self, *args, **kwargs)

    method.__doc__ = f"`ob.{name}` of this tensor."
    return method


def _in_place(combine: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Tensor]:
    def update(self: Tensor, other: Any) -> Tensor:
        is_stored_back = is_temporary(self)  # as is the `x[0]` of `x[0] += 1`
        return self._update(combine(self, other), is_stored_back)

    return update


class Tensor:
    """A value on the server: traced inside a function, and eager outside one.

    Only an eager tensor can give its value, change in place or go `backward`.
    """

    __slots__ = ()

    grad: Tensor | None  # of a leaf: the sum of what `backward` has given it
    requires_grad: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec(with_extents=True).shape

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
        return self._spec(with_extents=True).nbytes

    @property
    def T(self) -> Tensor:
        return ops.transpose(self)

    @property
    def mT(self) -> Tensor:
        return ops.swapaxes(self, -1, -2)

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError(f"len() at {user_line()}: a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(ops.any(self == value))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """Makes `array * tensor` and `np.exp(tensor)` ours."""
        from outboard._src import numpy_api  # its tables need `ops`, which needs this module first

        return numpy_api.call_ufunc(ufunc, method, operands, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Makes `np.dot(tensor, tensor)` and its like ours."""
        from outboard._src import numpy_api

        return numpy_api.call_function(function, args, kwargs)

    def requires_grad_(self, required: bool = True) -> Self:
        """Let an eager tensor be a gradient's source. Any traced one can be."""
        return self

    def detach(self) -> Tensor:
        return ops.stop_gradient(self)

    @property
    def is_leaf(self) -> bool:
        """Whether it has no history, so that `backward` stops here."""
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

    def _spec(self, with_extents: bool = False) -> wire.TensorSpec:
        raise NotImplementedError

    def _name_in(self, trace: Trace) -> str:
        raise NotImplementedError

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TracingError(
            f"at {user_line()}: a function cannot change a tensor in place; use ob.scatter"
        )

    def _update(self, result: Tensor, is_stored_back: bool = False) -> Tensor:
        """What `x += y` leaves in `x`. In a function, that is a new tensor."""
        trace = current_trace()
        assert trace, "only an eager tensor has a result outside a function"
        trace.note_update(self._name_in(trace), result._name_in(trace))
        return result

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

    def reshape(self, *shape: Any, order: str = "C") -> Tensor:
        if order != "C":
            raise InvalidArgumentError(f"at {user_line()}: the only order is 'C', not {order!r}")
        return ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return ops.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self) -> Tensor:
        """A tensor that changes independently of this one. Gradients flow through it."""
        return apply("Identity", self)

    def ravel(self) -> Tensor:
        return ops.reshape(self, -1)

    def flatten(self) -> Tensor:
        return self.copy().ravel()

    dot = _method("dot")
    round = _method("round")
    take = _method("take")
    trace = _method("trace")
    clip = _method("clip")
    sum = _method("sum")
    mean = _method("mean")
    prod = _method("prod")
    max = _method("max")
    min = _method("min")
    any = _method("any")
    all = _method("all")
    var = _method("var")
    std = _method("std")
    argmax = _method("argmax")
    argmin = _method("argmin")
    cumsum = _method("cumsum")
    cumprod = _method("cumprod")
    argsort = _method("argsort")
    repeat = _method("repeat")
    diagonal = _method("diagonal")
    __hash__ = object.__hash__

    # fmt: off
    def astype(self, dtype: Any) -> Tensor: return ops.astype(self, dtype)
    def squeeze(self, axis: ops.Axes = None) -> Tensor: return ops.squeeze(self, axis)
    def swapaxes(self, a: int, b: int) -> Tensor: return ops.swapaxes(self, a, b)
    def nonzero(self) -> tuple[Tensor, ...]: return ops.nonzero(self)

    def __getitem__(self, key: Any) -> Tensor: return ops.index(self, key)
    def __neg__(self) -> Tensor: return ops.negative(self)
    def __pos__(self) -> Tensor: return self.copy()
    def __round__(self, decimals: int = 0) -> Tensor: return ops.round(self, decimals)
    def __abs__(self) -> Tensor: return ops.abs(self)
    def __invert__(self) -> Tensor: return ops.invert(self)
    def __add__(self, other: Any) -> Tensor: return ops.add(self, other)
    def __radd__(self, other: Any) -> Tensor: return ops.add(other, self)
    def __sub__(self, other: Any) -> Tensor: return ops.subtract(self, other)
    def __rsub__(self, other: Any) -> Tensor: return ops.subtract(other, self)
    def __mul__(self, other: Any) -> Tensor: return ops.multiply(self, other)
    def __rmul__(self, other: Any) -> Tensor: return ops.multiply(other, self)
    def __truediv__(self, other: Any) -> Tensor: return ops.divide(self, other)
    def __rtruediv__(self, other: Any) -> Tensor: return ops.divide(other, self)
    def __floordiv__(self, other: Any) -> Tensor: return ops.floor_divide(self, other)
    def __rfloordiv__(self, other: Any) -> Tensor: return ops.floor_divide(other, self)
    def __mod__(self, other: Any) -> Tensor: return ops.remainder(self, other)
    def __rmod__(self, other: Any) -> Tensor: return ops.remainder(other, self)
    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]: return self // other, self % other
    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]: return other // self, other % self
    def __pow__(self, other: Any) -> Tensor: return ops.power(self, other)
    def __rpow__(self, other: Any) -> Tensor: return ops.power(other, self)
    def __matmul__(self, other: Any) -> Tensor: return ops.matmul(self, other)
    def __rmatmul__(self, other: Any) -> Tensor: return ops.matmul(other, self)
    def __and__(self, other: Any) -> Tensor: return ops.bitwise_and(self, other)
    def __rand__(self, other: Any) -> Tensor: return ops.bitwise_and(other, self)
    def __or__(self, other: Any) -> Tensor: return ops.bitwise_or(self, other)
    def __ror__(self, other: Any) -> Tensor: return ops.bitwise_or(other, self)
    def __xor__(self, other: Any) -> Tensor: return ops.bitwise_xor(self, other)
    def __rxor__(self, other: Any) -> Tensor: return ops.bitwise_xor(other, self)
    def __lshift__(self, other: Any) -> Tensor: return ops.left_shift(self, other)
    def __rlshift__(self, other: Any) -> Tensor: return ops.left_shift(other, self)
    def __rshift__(self, other: Any) -> Tensor: return ops.right_shift(self, other)
    def __rrshift__(self, other: Any) -> Tensor: return ops.right_shift(other, self)
    def __lt__(self, other: Any) -> Tensor: return ops.less(self, other)
    def __le__(self, other: Any) -> Tensor: return ops.less_equal(self, other)
    def __gt__(self, other: Any) -> Tensor: return ops.greater(self, other)
    def __ge__(self, other: Any) -> Tensor: return ops.greater_equal(self, other)
    def __eq__(self, other: Any) -> Any: return ops.equal(self, other)
    def __ne__(self, other: Any) -> Any: return ops.not_equal(self, other)
    # fmt: on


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

    def _spec(self, with_extents: bool = False) -> wire.TensorSpec:
        self._trace.has_read_shapes |= with_extents
        return self._trace.specs.of(self._name)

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
    """Runs operations at once, in one workspace."""

    def apply(
        self,
        domain: str,
        operator: str,
        operands: Sequence[Any],
        attributes: Mapping[str, Any],
        count: int,
    ) -> list[Tensor]: ...


# Of the enclosing `with ws:` blocks.
entered_executors: ContextVar[tuple[Executor, ...]] = ContextVar("executors", default=())


@contextlib.contextmanager
def entered(executor: Executor) -> Iterator[None]:
    token = entered_executors.set((*entered_executors.get(), executor))
    try:
        yield
    finally:
        entered_executors.reset(token)


def operation(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For a function of several operators: an eager argument says where all of them run."""

    @functools.wraps(function)
    def located(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        tensor = None if current_trace() else first_tensor([*args, *kwargs.values()])
        with contextlib.nullcontext() if tensor is None else entered(executor_for([tensor])):
            return function(*args, **kwargs)

    return located


def first_tensor(values: Sequence[Any]) -> Tensor | None:
    """Looks into nested lists and tuples too."""
    for value in values:
        found = first_tensor(value) if isinstance(value, list | tuple) else value
        if isinstance(found, Tensor):
            return found
    return None


def stacked(operand: Any) -> Any:
    """A list of tensors as one. As an array, it would be fetched and lose its gradient."""
    holds_tensors = isinstance(operand, list | tuple) and first_tensor(operand) is not None
    return ops.stack(operand) if holds_tensors else operand


def name_in(trace: Trace, operand: Any) -> str:
    """The graph's name for a tensor, a number or an array; "" for None."""
    operand = stacked(operand)
    if isinstance(operand, Tensor):
        return operand._name_in(trace)
    return "" if operand is None else trace.literal(operand)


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
    for operand in operands:
        if isinstance(operand, Tensor):
            if not hasattr(operand, "_executor"):
                raise TracingError(f"at {user_line()}: a traced tensor exists only in its function")
            return operand._executor
    if not entered_executors.get():
        raise InvalidArgumentError(
            f"at {user_line()}: no operand is a tensor, so it is not clear where to run this; "
            "put it inside `with ws:`, or make a tensor with ws.tensor(array)"
        )
    return entered_executors.get()[-1]
