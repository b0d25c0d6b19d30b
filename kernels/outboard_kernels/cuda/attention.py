"""Lowers attention and its gradient: to cuDNN where that gives our results, and else to blocks.

cuDNN's dropout draws other bits than ours. Its gradient also relies on the log-sum-exp, which loses
the sum in a row that a mask has filled with huge numbers. So neither is left to it.
"""

from collections.abc import Sequence

from outboard_kernels.attention import Operands, Scoring, named
from outboard_kernels.cuda import attention_blocks
from outboard_kernels.cuda.builder import Builder
from outboard_kernels.cuda.expressions import Expr
from outboard_kernels.cuda.plan import AttentionProblem, LibraryCall, is_aligned
from outboard_kernels.cuda.views import View, dense_strides
from outboard_kernels.dtypes import HALVES
from outboard_kernels.program import Shape, Spec

PRIMITIVES = ("attention", "attention_gradient")

# cuDNN compiles a kernel for each shape. Lengths that are multiples of this come again and again,
# as in training. Others, such as a prompt's, mostly come once.
_LENGTH_MULTIPLE = 64
_ALIGNMENT = 8  # of each row that cuDNN reads, in 16-bit elements
_BY_POSITION = (0, 2, 1, 3)  # In this order of axes, heads are split and joined without a copy.


def build(
    builder: Builder,
    primitive: str,
    *operands: Expr,
    given: Sequence[str],
    scoring: Scoring,
    results: Sequence[Spec],
) -> Sequence[Expr]:
    earlier, x = operands[: -len(given)], named(given, operands[-len(given) :])
    if _suits_cudnn(x, scoring):
        specs = (*(operand.spec for operand in operands), *results)
        strides = (*map(_strides_for, operands), *map(_own_strides, results))
        problem = AttentionProblem(primitive, scoring, specs, strides)
        if problem not in builder.unsupported:
            return _call_cudnn(builder, problem, operands, results)
    if primitive == "attention":
        return attention_blocks.forward(builder, x, scoring, results)
    return attention_blocks.gradient(builder, earlier[-1], x, scoring, results)


def _suits_cudnn(x: Operands[Expr], scoring: Scoring) -> bool:
    (queries, width), (keys, value_width) = x.q.shape[2:], x.v.shape[2:]
    is_plain = x.q.dtype in HALVES and len(x.given) == 3 and not scoring.softcap
    # The band ends on the diagonal from the first corner or the last, and leaves no query blind.
    is_causal = scoring.highest in (0, keys - queries) and queries <= keys
    return (
        is_plain
        and all(is_aligned(length, _LENGTH_MULTIPLE) for length in (queries, keys))
        and (is_causal or (scoring.lowest is None and scoring.highest is None))
        and width % _ALIGNMENT == value_width % _ALIGNMENT == 0
    )


def _call_cudnn(
    builder: Builder, problem: AttentionProblem, operands: Sequence[Expr], results: Sequence[Spec]
) -> list[View]:
    inputs = [
        x if isinstance(x, View) and _is_readable(x) else builder.dense(x, _order_of(x.spec))
        for x in operands
    ]
    outputs = [builder.scratch(spec, _order_of(spec)) for spec in results]
    builder.call(LibraryCall(tuple(view.pointer for view in inputs + outputs), problem), *outputs)
    return outputs


def _is_readable(x: View) -> bool:
    """Return whether cuDNN can read a view as it lies, such as a third of one projection."""
    *outer, inner = x.strides
    is_in_rows = x.source == "memory" and inner == 1 and all(n > 0 for n in outer)
    fits = all(is_aligned(n, _ALIGNMENT) for n in (*outer, x.offset))
    return x.dtype in HALVES and is_in_rows and fits


def _strides_for(x: Expr) -> Shape:
    return x.strides if isinstance(x, View) and _is_readable(x) else _own_strides(x.spec)


def _own_strides(spec: Spec) -> Shape:
    return dense_strides(spec.shape, _order_of(spec))


def _order_of(spec: Spec) -> Shape | None:
    """Return the order of axes for a tensor of our own. The log-sum-exp must be row-major."""
    return _BY_POSITION if spec.dtype in HALVES else None
