"""How to write an operator.

A *lowering*, registered with `@lowers`, runs once for each set of dtypes, shapes and settings. Its
tensors are stand-ins without contents, on which it may use any of PyTorch's operators and, through
`node`, the server's. It returns tensors, or values that have just the dtypes and shapes that
PyTorch's meta kernel `expects`. It changes an argument by `copy_`. The forms in place and with
`out=` are derived from it.

An operator that must see the real tensors, because its result's shape depends on their contents or
because it moves or shares memory, is registered with `@performs` and runs at each call. Reading
contents sends the record, and after that only tensors are of use, and no values.

Either kind may return NotImplemented. The lowering, or else PyTorch's decomposition, is then used.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

from outboard.torch._lazy import lines, record
from outboard.torch._lazy.values import Value
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import RemoteTensor
from outboard_protocol.errors import UnsupportedError

aten, prims = torch.ops.aten, torch.ops.prims

Tensor: TypeAlias = torch.Tensor
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Number(NamedTuple):
    """Stands for a Python number whose value may differ at each call, such as a rate."""

    value: Value  # a float64, int64 or bool scalar
    example: float  # Only its type counts.


class Lowering(NamedTuple):
    function: Callable[..., Any]
    takes_numbers: bool = False


LOWERINGS: dict[OpOverload, Lowering] = {}
PERFORMED: dict[OpOverload, Callable[..., Any]] = {}
expected: ContextVar[Any] = ContextVar("expected")


def lowers(*operators: Any, numbers: bool = False) -> Callable[[_Function], _Function]:
    """Register a lowering. With `numbers`, it gets a `Number` for each of a caller's scalars."""

    def register(function: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(_overloads(operators), Lowering(function, numbers)))
        return function

    return register


def performs(*operators: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        PERFORMED.update(dict.fromkeys(_overloads(operators), function))
        return function

    return register


def _overloads(operators: Sequence[OpOverload | OpOverloadPacket]) -> list[OpOverload]:
    """Return the overloads. A packet, such as `aten.add`, stands for all that take no `out=`."""
    found = [operator for operator in operators if isinstance(operator, OpOverload)]
    for packet in operators:
        if isinstance(packet, OpOverloadPacket):
            overloads = (getattr(packet, name) for name in packet.overloads())
            found += [op for op in overloads if not any(a.is_out for a in op._schema.arguments)]
    return found


def expects() -> Any:
    """Return the results of the operator that is being lowered, as meta tensors."""
    return expected.get()


def node(operator: str, /, *inputs: Any, **attributes: Any) -> Value:
    """Record one of the server's operators. It takes tensors, and all that `record.nodes` does."""
    return nodes(operator, 1, *inputs, **attributes)[0]


def nodes(operator: str, count: int, /, *inputs: Any, **attributes: Any) -> list[Value]:
    return record.nodes(operator, count, *map(_operand, inputs), **attributes)


def _operand(x: Any) -> Any:
    return access.read(x) if isinstance(x, RemoteTensor) else x.value if type(x) is Number else x


def tensor(value: Value, like: Tensor, *, dtype: Any = None, shape: Any = None) -> Tensor:
    """Return a value as a tensor. The caller knows it to be `like` another, or as stated."""
    return access.as_tensor(value, dtype or like.dtype, like.shape if shape is None else shape)


def cast(x: Tensor | Value | Number | float, dtype: torch.dtype) -> Tensor:
    """Return a tensor or a number as a tensor of this dtype."""
    if isinstance(x, torch.Tensor):
        return x.to(dtype)
    return access.as_tensor(node("onnx.Cast", x, to=dtype), dtype, ())


def common_dtype(a: Tensor, b: Tensor | Number) -> torch.dtype:
    """Return the dtype in which PyTorch compares two operands."""
    return torch.result_type(a, b.example if isinstance(b, Number) else b)


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which PyTorch computes with another."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def gradients(
    function: Callable[..., Value | Tensor], sources: Sequence[Tensor], seed: Tensor
) -> list[Value]:
    """Have the server differentiate `function(*sources)`, whose gradient is `seed`.

    This gives an operator's backward from its forward. The server drops the forward's work that is
    not needed, and shares the rest with an equal forward in the same step.
    """
    copies = [tensor(node("onnx.Identity", source), source) for source in sources]
    return nodes("outboard.Gradient", len(copies), function(*copies), seed, *copies)


def refuse_unless(holds: bool, name: str, need: str) -> None:
    """Check an operator's arguments where no meta kernel does."""
    if not holds:
        raise RuntimeError(f"{name} at {lines.current()}: expected {need}")


def require(condition: Tensor, message: str) -> None:
    """Make the run fail unless the condition holds throughout. This reads nothing."""
    nodes("outboard.Check", 0, condition, message=message)


def unsupported(name: str, reason: str = "") -> UnsupportedError:
    """Return the error for an operator or, with a `reason` such as "with a mask", a use of it."""
    what = f"{name} {reason}".strip()
    return UnsupportedError(
        f"at {lines.current()}: the device 'outboard' cannot run {what}; to run it on this "
        "machine, move its operands there with .cpu()"
    )
