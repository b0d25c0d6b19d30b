"""Plans a loop: its body becomes a plan of its own, which one command repeats.

The state has memory that each trip updates in place, as a step does its blobs. A trip's rows are
views like any other, at addresses that move on from trip to trip, so no kernel copies them.
"""

import math
from collections.abc import Callable, Sequence
from typing import cast

from outboard_kernels.cuda.builder import LIBRARY_ALIGNMENT, Builder
from outboard_kernels.cuda.expressions import Expr
from outboard_kernels.cuda.plan import (
    WIDTH,
    Cursor,
    Layout,
    Plan,
    Pointer,
    Region,
    Repeat,
    aligned,
    is_aligned,
)
from outboard_kernels.cuda.views import View, dense_strides
from outboard_kernels.dtypes import UINT8
from outboard_kernels.extents import opaque
from outboard_kernels.program import Instruction, Program, Spec

# These rough figures of a GPU only decide how many trips are launched at a time.
_SECONDS_PER_COMMAND, _BYTES_PER_SECOND, _MULTIPLICATIONS_PER_SECOND = 1e-5, 1e12, 2e13


def build(
    builder: Builder,
    plan_body: Callable[[Program, Sequence[View]], Plan],
    *operands: Expr,
    body: Program,
    carried: int,
    scanned: int,
    length: int | None,
    conditional: bool,
    results: Sequence[Spec],
    in_place: Sequence[int] = (),
) -> list[View]:
    """Append a loop to the builder's work. `plan_body` takes the views of the body's arguments."""
    state = [
        cast(View, x) if k in in_place else builder.write(x, builder.scratch(x.spec))
        for k, x in enumerate(operands[:carried])
    ]
    sequences = [_with_aligned_rows(builder, x) for x in operands[carried : carried + scanned]]
    captured = [builder.repeatable(x) for x in operands[carried + scanned :]]
    stacks = [_aligned_rows(builder, spec) for spec in results[carried:]]

    arguments = [*state, *map(_first_row, sequences), *captured]
    plan = plan_body(body, [x._replace(region=Region("load", k)) for k, x in enumerate(arguments)])
    arena = builder.scratch(Spec(UINT8, (_nbytes(plan.layout),)))
    loop = Repeat(
        plan,
        arena.pointer,
        loads=(*map(_fixed, state), *map(_moving, sequences), *map(_fixed, captured)),
        stores=(*map(_fixed, state), *map(_moving, stacks)),
        trips=length,
        is_conditional=conditional,
        seconds=_seconds(body, plan),
    )
    builder.call(loop, arena, *state, *stacks)
    return [*state, *stacks]


@opaque
def _nbytes(layout: Layout) -> int:
    return layout.nbytes


def _with_aligned_rows(builder: Builder, x: Expr) -> View:
    """Return `x` with rows that are all aligned alike, since the body is planned for the first."""
    step = _alignment(x.spec)
    if isinstance(x, View) and x.source in ("memory", "bits") and is_aligned(x.strides[0], step):
        return x
    return builder.write(x, _aligned_rows(builder, x.spec))


def _aligned_rows(builder: Builder, spec: Spec) -> View:
    length, *row = spec.shape
    stride = aligned(math.prod(row), _alignment(spec))
    memory = builder.scratch(Spec(spec.dtype, (length, stride)))
    return memory._replace(shape=spec.shape, strides=(stride, *dense_strides(tuple(row))))


def _alignment(spec: Spec) -> int:
    """Return the elements to which a vector and a library's operand must be aligned."""
    return max(WIDTH, LIBRARY_ALIGNMENT // spec.dtype.itemsize)


def _first_row(x: View) -> View:
    return x._replace(shape=x.shape[1:], strides=x.strides[1:])


def _fixed(x: View) -> Cursor:
    return Cursor(Pointer(x.region), 0)


def _moving(x: View) -> Cursor:
    return Cursor(Pointer(x.region), x.strides[0] * x.dtype.itemsize)


def _seconds(body: Program, plan: Plan) -> float:
    """Estimate the time of one trip."""
    nbytes, multiplications = sum(label.nbytes for label in plan.labels), 0
    for instruction in body.instructions:
        operands = [body.instructions[operand].spec for operand in instruction.operands]
        if (count := _multiplications(instruction, operands)) is not None:
            nbytes += sum(operand.nbytes for operand in operands)
            multiplications += count
    inner = (c.seconds * (c.trips or 1) for c in plan.commands if isinstance(c, Repeat))
    launching = _SECONDS_PER_COMMAND * (1 + len(plan.commands))
    working = nbytes / _BYTES_PER_SECOND + multiplications / _MULTIPLICATIONS_PER_SECOND
    return launching + working + sum(inner)


def _multiplications(instruction: Instruction, operands: Sequence[Spec]) -> int | None:
    """Count them for a primitive that does far more than it writes. For others, return None."""
    match instruction.primitive:
        case "matmul" | "packed_matmul":
            return operands[0].size * instruction.spec.shape[-1]
        case "conv" | "conv_input_gradient" | "conv_weight_gradient":
            return instruction.param("conv").multiplications
        case "attention" | "attention_gradient":
            q, k, v, *_ = operands[-len(instruction.param("given")) :]
            forwards = math.prod(q.shape[:3]) * k.shape[2] * (q.shape[3] + v.shape[3])
            return forwards if instruction.primitive == "attention" else 3 * forwards
        case "reduce" | "overlap_add":  # These only add, but may read a huge broadcast.
            return 0
    return None
