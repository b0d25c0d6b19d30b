"""Einsum has property tests too, in tests/sdk/test_linear.py."""

from functools import partial

import numpy as np

import outboard as ob
from support.table import BOOL, F16, F32, F64, I32, Given, Refusal, Sample, T, node, operator


def summation(subscripts, *inputs, **options):
    return Sample(
        partial(ob.einsum, subscripts), partial(np.einsum, subscripts), *inputs, **options
    )


def refusal(error, message, subscripts, *inputs):
    return Refusal(error, message, partial(ob.einsum, subscripts), *inputs)


operator(
    "onnx.Einsum",
    summation("...ij, ...jk", T(2, 1, 2, 3), T(3, 3, 2), dtypes=(BOOL, I32, F16, F32, F64)),
    summation("iji,jk,kl->li", T(2, 3, 2), T(3, 4), T(4, 2)),
    Sample(partial(ob.einsum, "...i->i"), lambda x: x.sum((0, 1)), T(2, 3, 4)),
    refusal(ob.InvalidArgumentError, r"is for 2 operand\(s\), and got 1", "i,i", T(2)),
    refusal(ob.InvalidArgumentError, "subscripts are letters", "i..j", T(2, 2)),
    refusal(ob.InvalidArgumentError, "each once", "i->ii", T(2)),
    refusal(ob.InvalidArgumentError, "only the operands' axes", "i->j", T(2)),
    refusal(ob.ShapeError, "do not match the axes", "...ij", T(2)),
    refusal(ob.ShapeError, "equal extents", "ii", T(2, 1)),
    refusal(ob.ShapeError, "disagree on the axis 'j'", "ij,jk", T(2, 3), T(4, 2)),
)
operator(
    "onnx.Det",
    Sample(node("Det"), np.linalg.det, T(2, 4, 4)),
    Sample(node("Det"), lambda _: 0.0, Given([[0, 1, 2], [0, 3, 1], [0, 5, 7]])),
    Sample(node("Det"), np.linalg.det, T(2, 0, 0), gradient=False),
    Refusal(ob.ShapeError, "square matrices", node("Det"), T(2, 3)),
)
