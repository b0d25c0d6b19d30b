"""Finds the conversions in a segment."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outboard_kernels.backend import Backend
from outboard_kernels.cpu import elementwise
from outboard_kernels.extents import Extent, holds
from outboard_kernels.program import VIEWS, Instruction, Program, Shape, Spec
from outboard_server.compiler.primitives import BlobKey, Key
from outboard_server.compiler.segments import Segment

# These primitives read an operand from memory, so its conversion could not be fused with them.
_READERS = frozenset({"matmul", "conv", "conv_input_gradient", "gather", "loop"})
# A reader's operand may be such a view of a copy, which then serves a product and its gradient.
_WHOLE_VIEWS = VIEWS - {"slice", "windows"}
# A conversion is made of these. A guard must stay in its run, and a packed matrix must stay packed.
_FREE = VIEWS - {"windows"} | {"constant", "iota"}
_CONVERTING = (
    _FREE | elementwise.PRIMITIVES - {"guard"} | {"reduce", "gather", "concatenate", "pad"}
)

_MIN_ELEMENTS = 1 << 14  # A smaller weight is converted about as fast as its copy is looked up.
_MAX_INSTRUCTIONS = 32


@dataclass(frozen=True, eq=False)
class Conversion:
    """Equal conversions are one object, from whatever graph, and so are cheap to look up."""

    segment: Segment  # It has blobs for arguments, and stores the copy in the register 0.
    specs: tuple[Spec, ...]  # of those blobs
    result: Spec  # of the copy


_conversions: weakref.WeakValueDictionary[Segment, Conversion] = weakref.WeakValueDictionary()


class Use(NamedTuple):
    """How a reader gets one of its operands from a copy."""

    conversion: Conversion
    views: list[Instruction]  # which lead from the copy to the operand, whatever their dtype


Uses = Mapping[tuple[int, int], Use]  # by the reader's position, and the operand's index there


def find_uses(segment: Segment, backend: Backend) -> Uses:
    """Return the operands that could come from copies. The program may have extents in it."""
    steady, uses = _steady(segment), {}
    for position, reader in enumerate(segment.program.instructions):
        if reader.primitive in _READERS and position not in steady:
            for index, primitive in enumerate(_primitives_reading(reader)):
                if use := _use(segment, steady, reader.operands[index], primitive, backend):
                    uses[position, index] = use
    return uses


def _primitives_reading(reader: Instruction) -> list[str]:
    """Return what reads each operand. A loop may capture one for products alone."""
    primitives = [reader.primitive] * len(reader.operands)
    if reader.primitive == "loop":
        body: Program = reader.param("body")
        others = (i.operands for i in body.instructions if i.primitive != "matmul")
        elsewhere = set(body.stores).union(*others)
        first_captured = reader.param("carried") + reader.param("scanned")
        for position, load in enumerate(body.instructions):
            is_factor = load.primitive == "load" and position not in elsewhere
            if is_factor and load.param("index") >= first_captured:
                primitives[load.param("index")] = "matmul"
    return primitives


def _steady(segment: Segment) -> set[int]:
    """Return the instructions that depend only on constants and on blobs that are not assigned."""
    steady: set[int] = set()
    assigned = set(segment.stores)
    for position, instruction in enumerate(segment.program.instructions):
        if instruction.primitive == "load":
            key = segment.arguments[instruction.param("index")]
            is_steady = isinstance(key, BlobKey) and key not in assigned
        else:
            is_steady = instruction.primitive in _CONVERTING and steady >= {*instruction.operands}
        if is_steady and not holds((instruction.params, instruction.spec), Extent):
            steady.add(position)
    return steady


def _use(
    segment: Segment, steady: set[int], position: int, reader: str, backend: Backend
) -> Use | None:
    instructions = segment.program.instructions
    views: list[Instruction] = []
    while (weight := instructions[position]).primitive in _WHOLE_VIEWS:
        views.insert(0, weight)
        (position,) = weight.operands
    if position not in steady or weight.spec.size < _MIN_ELEMENTS:
        return None
    behind = _behind(segment.program, position)
    if len(behind) > _MAX_INSTRUCTIONS:
        return None

    # The copy keeps the layout that the weight would have had, and so a product's rounding too.
    preferred = backend.preferred_format(reader, weight.spec, segment.program.tf32)
    natural = _memory_order(segment.program, position)
    order = preferred.order if preferred.order and not views else natural
    is_free = all(instructions[k].primitive in _FREE | {"load"} for k in behind)
    if is_free and (preferred.dtype, order) == (weight.spec.dtype, natural):
        return None
    spec = Spec(preferred.dtype, tuple(weight.spec.shape[axis] for axis in order))
    if (conversion := _conversion(segment, behind, order, spec)) is None:
        return None
    if list(order) != sorted(order):
        params = (("axes", tuple(map(order.index, sorted(order)))),)
        views.insert(0, Instruction("transpose", (), params, weight.spec, weight.origin))
    return Use(conversion, views)


def _behind(program: Program, position: int) -> list[int]:
    """Return an instruction and those that it needs, in order, or just too many of them."""
    found = [position]
    for each in found:
        if len(found) <= _MAX_INSTRUCTIONS:
            found += {*program.instructions[each].operands} - {*found}
    return sorted(found)


def _memory_order(program: Program, position: int) -> Shape:
    """Return a result's axes from the outermost. An elementwise one follows its operand's."""
    instructions = program.instructions
    primitive, operands, _, spec, _ = instruction = instructions[position]
    if primitive == "transpose":
        return tuple(map(instruction.param("axes").index, _memory_order(program, operands[0])))
    whole = [x for x in operands if instructions[x].spec.shape == spec.shape]
    if primitive in elementwise.PRIMITIVES and whole:
        return _memory_order(program, whole[0])
    return tuple(range(len(spec.shape)))


def _conversion(segment: Segment, behind: list[int], order: Shape, spec: Spec) -> Conversion | None:
    """Return what stores the last of these instructions, unless that is larger than its blobs."""
    instructions: list[Instruction] = []
    blobs: dict[Key, Spec] = {}
    for instruction in (segment.program.instructions[position] for position in behind):
        if instruction.primitive == "load":
            blobs[segment.arguments[instruction.param("index")]] = instruction.spec
            instruction = instruction._replace(params=(("index", len(blobs) - 1),))
        operands = tuple(map(behind.index, instruction.operands))
        instructions.append(instruction._replace(operands=operands, origin=""))
    if spec.size > sum(blob.size for blob in blobs.values()):
        return None

    def finish(primitive: str, dtype: np.dtype, /, **params: object) -> None:
        last, result = len(instructions) - 1, Spec(dtype, spec.shape)
        instructions.append(Instruction(primitive, (last,), tuple(params.items()), result))

    if list(order) != sorted(order):
        finish("transpose", instructions[-1].spec.dtype, axes=order)
    if instructions[-1].spec.dtype != spec.dtype:
        finish("cast", spec.dtype, dtype=spec.dtype)
    program = Program(tuple(instructions), (len(instructions) - 1,), (), overwrites=(None,))
    own = Segment(program, tuple(blobs), stores=(0,), released=())
    return _conversions.setdefault(own, Conversion(own, tuple(blobs.values()), spec))
