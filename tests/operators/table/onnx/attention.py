from functools import partial

import numpy as np
from scipy.special import softmax

import outboard as ob
from support.table import BOOL, FLOATS, I32, Refusal, Sample, T, node, operator


def weights(q, k, bias=0.0, scale=None, cap=None):
    scores = q @ np.repeat(k, q.shape[1] // k.shape[1], 1).swapaxes(2, 3)
    scores = scores * (scale or q.shape[3] ** -0.5)
    scores = cap * np.tanh(scores / cap) if cap else scores
    return np.nan_to_num(softmax(scores + bias, -1))


def attend(q, k, v, *arguments, **options):
    return weights(q, k, *arguments, **options) @ np.repeat(v, q.shape[1] // v.shape[1], 1)


def only(visible):
    return np.where(visible, 0, -np.inf)


def packed_with_past(q, k, v, mask, past_key, past_value):
    q, k, v = (x.reshape(2, 3, -1, 2).swapaxes(1, 2) for x in (q, k, v))
    k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    window = np.tri(3, 5, 2, bool) & ~np.tri(3, 5, 0, bool)
    bias = np.pad(mask, [(0, 0), (0, 1)], constant_values=-np.inf) + only(window)
    y = attend(q, k, v, bias, cap=1.5).swapaxes(1, 2).reshape(2, 3, 8)
    return y, k, v, weights(q, k, bias, cap=1.5)


def with_lengths(q, k, v, _mask, _past_key, _past_value, lengths):
    visible = [np.tri(3, 4, n - 3 + 1, bool) & (np.arange(4) < n) for n in lengths]
    return attend(q, k, v, only(visible)[:, None])


QKV = T(2, 4, 3, 2), T(2, 2, 4, 2), T(2, 2, 4, 3)
SECOND_SEES_NOTHING = np.array([[True], [False], [True]])
operator(
    "onnx.Attention",
    Sample(
        partial(ob.attention, causal=True, scale=0.25),
        partial(attend, bias=only(np.tri(3, 4)), scale=0.25),
        *QKV,
        dtypes=FLOATS,
    ),
    Sample(ob.attention, lambda q, k, v, m: attend(q, k, v, only(m)), *QKV, SECOND_SEES_NOTHING),
    Sample(ob.attention, attend, *QKV, only(SECOND_SEES_NOTHING).astype(np.float32)),
    Sample(
        node(
            "Attention",
            4,
            q_num_heads=4,
            kv_num_heads=2,
            is_causal=1,
            left_window_size=1,
            softcap=1.5,
            qk_matmul_output_mode=3,
        ),
        packed_with_past,
        *(T(2, 3, 8), T(2, 3, 4), T(2, 3, 4), T(3, 4), T(2, 2, 2, 2), T(2, 2, 2, 2)),
    ),
    Sample(
        node("Attention", right_window_size=1),
        with_lengths,
        *(*QKV, None, None, None, np.array([1, 3])),
    ),
    Refusal(ob.ShapeError, r"\(batch, heads, length, width\)", ob.attention, *[T(2, 3, 4)] * 3),
    Refusal(ob.ShapeError, "into 3 heads", node("Attention", q_num_heads=3), *[T(2, 3, 4)] * 3),
    Refusal(ob.ShapeError, "differ only in width", ob.attention, *QKV[:2], T(2, 2, 5, 3)),
    Refusal(ob.ShapeError, "batch and width", ob.attention, T(2, 4, 3, 5), *QKV[1:]),
    Refusal(ob.ShapeError, "evenly", ob.attention, T(2, 3, 3, 2), *QKV[1:]),
    Refusal(ob.ShapeError, "cannot broadcast the mask", ob.attention, *QKV, T(2, 4)),
    Refusal(ob.InvalidArgumentError, "does not match keys", ob.attention, *QKV, T(3, dtype=BOOL)),
    Refusal(ob.DtypeError, "a mask of bools", ob.attention, *QKV, T(3, 4, dtype=I32)),
    Refusal(ob.InvalidArgumentError, "come together", node("Attention"), *QKV, None, QKV[1]),
    Refusal(ob.InvalidArgumentError, "window", node("Attention", left_window_size=-2), *QKV),
)
