"""Encodes programs and plans as MessagePack, for the way to a worker and back.

MessagePack has no records, so each is sent as a map from its type's name to its fields. Only the
types that are listed here, and the functions of recordings, can be built from a message.
"""

from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from outboard_kernels import attention, extents, packing, program
from outboard_kernels.cuda import plan, plan_templates
from outboard_kernels.templates import Blank

_TYPES = (
    packing.Packing,
    attention.Scoring, plan.AttentionProblem,
    program.Convolution, program.Instruction, program.Program, program.Spec,
    plan.ConvolutionProblem, plan.Gemm, plan.Launch, plan.Layout, plan.LibraryCall, plan.Matrices,
    plan.Label, plan.Plan, plan.Pointer, plan.Region, plan.Transfer, plan.Undo, np.dtype,
    plan.Cursor, plan.Repeat,
    Blank, extents.Recording, extents.Entry, plan.Temporaries, plan_templates.PlanTemplate,
)  # fmt: skip
_RECORDS: dict[str, Callable[..., object]] = {record.__name__: record for record in _TYPES}
_RECORDS["function"] = extents.FUNCTIONS.__getitem__


def encode(message: object, yield_point: Callable[[], None] = lambda: None) -> bytes:
    def as_plain_data(value: Any) -> object:
        if type(value) is tuple:
            return list(value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.dtype):
            return {"dtype": [value.type.__name__]}
        if isinstance(value, Blank | extents.Extent):  # An extent's tape stays behind.
            return {"Blank": [value.slot]}
        if callable(value):
            return {"function": [value.__qualname__]}
        if type(value).__name__ not in _RECORDS:
            raise TypeError(f"a {type(value).__name__} cannot be sent between processes")
        yield_point()
        return {type(value).__name__: list(value)}

    return msgpack.packb(message, default=as_plain_data, strict_types=True)


def decode(data: bytes, yield_point: Callable[[], None] = lambda: None) -> Any:
    """Decode a message. Its lists come back as tuples."""

    def as_record(mapping: dict[Any, Any]) -> object:
        yield_point()
        name = next(iter(mapping), None)
        return _RECORDS[name](*mapping[name]) if isinstance(name, str) else mapping

    return msgpack.unpackb(data, object_hook=as_record, use_list=False, strict_map_key=False)
