"""Operators that are given a `generator`. It draws a seed for the call, on this machine."""

from typing import Any

import torch
from torch._ops import OpOverload

from outboard.torch._lazy import record
from outboard.torch._ops.lowering import unsupported
from outboard.torch._tensors import access, generator


def with_own_generator(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
    if not given:
        return NotImplemented
    if record.is_nested():  # Each run would repeat the one seed.
        raise unsupported(op.overloadpacket.__name__, "with a generator, in a recorded step")
    seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=given[0]))
    with generator.replaced_by(access.as_tensor(generator.state_for(seed), torch.uint64, (4,))):
        return op(*map(_left_out, args), **{name: _left_out(x) for name, x in kwargs.items()})


def _left_out(x: Any) -> Any:
    return None if isinstance(x, torch.Generator) else x
