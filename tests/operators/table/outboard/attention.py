from functools import partial

import numpy as np
from scipy.special import softmax

import outboard as ob
from support import philox
from support.table import FLOATS, Refusal, Sample, T, node, operator


def with_one_draw(q, k, v):
    return node("outboard.AttentionWithDropout", is_causal=1)(philox.FIRST_DRAW, 0.25, q, k, v)


def spelled_out(q, k, v):
    scores = np.where(np.tri(3, 5, dtype=bool), q @ k.mT / 2, -np.inf)
    return philox.dropout(softmax(scores, -1), 0.25)[0] @ v


QKV = T(2, 2, 3, 4), T(2, 1, 5, 4), T(2, 1, 5, 3)
operator(
    "outboard.AttentionWithDropout",
    Sample(with_one_draw, spelled_out, *QKV, dtypes=FLOATS),
    Sample(partial(ob.attention, dropout=1.0), lambda q, k, v: 0 * spelled_out(q, k, v), *QKV),
    Refusal(ob.InvalidArgumentError, "not 1.5", partial(ob.attention, dropout=1.5), *QKV),
)
