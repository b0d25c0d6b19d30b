from functools import partial

import numpy as np
import scipy.linalg

import outboard as ob
from support.table import Given, Refusal, Sample, T, node, operator

# Its upper triangle is not its lower one's mirror, and must not be read.
DEFINITE = Given([[[4, 9, 9], [1, 3, 9], [-1, 0.5, 5]], [[2, 7, 7], [0.5, 6, 7], [1, 2, 3]]])
cholesky, solve = node("outboard.Cholesky"), node("outboard.TriangularSolve")
lower_upper, order = node("outboard.LU", 2), node("outboard.PivotedOrder")
householder = node("outboard.QR", 2)


def factors(x):
    packed, pivots = scipy.linalg.lu_factor(x)
    return packed, pivots.astype(np.int64)


operator(
    "outboard.Cholesky",
    Sample(cholesky, np.linalg.cholesky, DEFINITE),
    Sample(
        cholesky, lambda _: np.array([[1, 0], [2, np.nan]]), Given([[1, 2], [2, 1]]), gradient=False
    ),
    Sample(cholesky, np.linalg.cholesky, T(2, 0, 0), gradient=False),
    Refusal(ob.ShapeError, "square matrices", cholesky, T(2, 3)),
)
operator(
    "outboard.TriangularSolve",
    Sample(solve, partial(scipy.linalg.solve_triangular, lower=True), DEFINITE, T(2, 3, 4)),
    Refusal(ob.ShapeError, "for each row", solve, T(3, 3), T(2, 3)),
)
operator(
    "outboard.LU",
    *(Sample(lower_upper, factors, T(*shape)) for shape in [(2, 4, 4), (3, 5), (5, 3)]),
    Refusal(ob.ShapeError, "needs matrices", lower_upper, T(3)),
)
operator(
    "outboard.PivotedOrder",
    Sample(order, lambda *_: np.array([[2, 0, 1], [0, 1, 2]]), np.array([[2, 2], [0, 1]]), 3),
    Refusal(ob.IndexOutOfRangeError, "pivot 3", order, np.array([3]), 3),
    Refusal(ob.ShapeError, "at most 1 pivots", order, np.array([0, 0]), 1),
)


def reflections(x):
    return scipy.linalg.qr(x, mode="raw")[0]


def multiplied(x, y, transpose):
    return node("outboard.Reflect", transpose=transpose)(*householder(x), y)


def singular_values(x):
    turned = x @ node("outboard.SingularVectors")(x)
    return ob.sort(ob.sqrt((turned * turned).sum(-2)), descending=True)


operator(
    "outboard.QR",
    *(Sample(householder, reflections, T(*shape)) for shape in [(4, 4), (3, 5), (5, 3)]),
    Sample(householder, reflections, Given([[0, 1], [0, 2], [0, 2]]), gradient=False),
)
operator(
    "outboard.Reflect",
    Sample(
        partial(multiplied, transpose=False),
        lambda x, y: scipy.linalg.qr(x)[0] @ y,
        T(2, 4, 3),
        T(2, 4, 2),
    ),
    Sample(
        partial(multiplied, transpose=True),
        lambda x, y: scipy.linalg.qr(x)[0].T @ y,
        T(4, 3),
        T(4, 2),
    ),
    Refusal(ob.ShapeError, "no reflections", partial(multiplied, transpose=True), T(4, 3), T(3, 3)),
)
operator(
    "outboard.SingularVectors",
    *(
        Sample(singular_values, np.linalg.svdvals, x, gradient=False)
        for x in [T(2, 9, 7), T(6, 6), T(3, 1), T(3, 0), Given([[1, 2, 0], [2, 4, 0], [3, 6, 0]])]
    ),
)
