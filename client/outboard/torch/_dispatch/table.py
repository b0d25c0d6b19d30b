"""Chooses, once for each of PyTorch's operators, how the device takes it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from outboard.torch._dispatch import derived
from outboard.torch._dispatch.lowered import Lowered
from outboard.torch._dispatch.seeded import with_own_generator
from outboard.torch._dispatch.views import View, ViewInPlace, refuse_overlap
from outboard.torch._lazy import pacing, record
from outboard.torch._ops.lowering import LOWERINGS, PERFORMED, Lowering, aten, unsupported
from outboard.torch._tensors.tensor import tracked
from outboard_protocol import errors

Handler = Callable[..., Any]

# Their schemas do not say so, but these share their argument's memory.
_ALSO_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
# These make an empty tensor and fill it, on whichever device they are asked to.
_FACTORIES_LIKE = (
    aten.empty_like, aten.full_like, aten.new_empty, aten.new_empty_strided, aten.new_full,
    aten.new_ones, aten.new_zeros, aten.ones_like, aten.rand_like, aten.randint_like,
    aten.randn_like, aten.zeros_like,
)  # fmt: skip

# Decompositions that nest deeper than this go in a circle, for lack of one of their operators.
_MAX_DEPTH = 24

# An operator's own hash is written in Python, so the key is the function that it wraps.
_handlers: dict[Handler, list[Handler]] = {}
_under_way: list[OpOverload] = []  # Each is called by the one before.


def dispatch(op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Record a call. This is the `__torch_dispatch__` of the device's tensors."""
    pacing.before_operator()
    with record.lock:
        if (handlers := _handlers.get(op._op)) is None:
            handlers = _handlers[op._op] = list(_handlers_for(op))
        depth = len(_under_way)
        try:
            _under_way.append(op)
            for handler in handlers if depth < _MAX_DEPTH else ():
                result = handler(*args, **kwargs) if kwargs else handler(*args)
                if result is not NotImplemented:
                    return result
            raise unsupported(op.overloadpacket.__name__)
        except errors.UnsupportedError as error:
            raise UnsupportedError(_with_first_call(str(error))) from None
        finally:
            del _under_way[depth:]


class _WithoutTypeError(type):
    def mro(cls) -> list[type]:
        return [base for base in super().mro() if base is not TypeError]


class UnsupportedError(errors.UnsupportedError, metaclass=_WithoutTypeError):
    """A tensor's Python operators swallow any TypeError, so `x == 1j` would just be False."""


def _with_first_call(message: str) -> str:
    """Start a refusal with the operator that the program called, which may have needed another."""
    if not message.startswith("at "):
        return message
    name, node = _under_way[0].overloadpacket.__name__, torch._C._current_autograd_node()
    return f"{name} in {node.name()} {message}" if node else f"{name} {message}"


def _handlers_for(op: OpOverload) -> Iterator[Handler]:
    """Yield the ways to take an operator, the best first."""
    packet, schema = op.overloadpacket, op._schema
    if any(parameter.name == "generator" for parameter in schema.arguments):
        yield functools.partial(with_own_generator, op)
    if op is aten.copy_.default or (schema.is_mutable and torch.Tag.pointwise in op.tags):
        yield functools.partial(refuse_overlap, op)
    if op in PERFORMED:
        yield PERFORMED[op]
    if op in LOWERINGS:
        yield Lowered(op, LOWERINGS[op])
    # A primitive's own kernel would only call the operator that it came from, and that of an
    # operator for devices to override would only raise.
    is_basic = op.namespace == "prims" or packet.__name__.endswith("_overrideable")
    explicit = not is_basic and _kernel(op, DispatchKey.CompositeExplicitAutograd)
    # Autograd takes these apart itself, so they come whole only in inference mode and in lowerings.
    if implicit := _kernel(op, DispatchKey.CompositeImplicitAutograd):
        is_untracked = op.is_view and not _kernel(op, DispatchKey.ADInplaceOrView)
        yield functools.partial(tracked, implicit) if is_untracked else implicit
    elif explicit and op.namespace != "aten":  # A program's own code may do more than a recipe.
        yield explicit
    elif torch.Tag.inplace_view in op.tags:
        yield ViewInPlace(op)
    elif op.is_view or packet in _ALSO_VIEWS:
        yield View(op)
    elif explicit and (packet in _FACTORIES_LIKE or packet.__name__.startswith("_foreach_")):
        yield explicit
    elif schema.is_mutable and (pure := derived.pure_form(op)):
        has_out = any(parameter.is_out for parameter in schema.arguments)
        yield derived.with_out(op, pure) if has_out else Lowered(op, derived.in_place(pure))
    elif compose := decomposition_table.get(op) or explicit:
        yield Lowered(op, Lowering(compose))


def _kernel(op: OpOverload, key: DispatchKey) -> Handler | None:
    """Return PyTorch's own kernel that is written in other operators, if it has one."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return functools.partial(op._op_dk, key) if has_kernel else None
