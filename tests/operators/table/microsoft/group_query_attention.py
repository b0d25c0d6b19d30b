import numpy as np

import outboard as ob
from support.ort import agreement, reference
from support.table import F32, Refusal, Sample, T, node, operator

NAME, HEADS = "microsoft.GroupQueryAttention", {"num_heads": 4, "kv_num_heads": 2}
ANGLES = [T(9, 8, low=-1, high=1)] * 2


def qkv(batch, length):
    return [T(batch, length, heads * 16, low=-1, high=1) for heads in (4, 2, 2)]


def cache(batch, length):
    return [T(batch, 2, length, 16)] * 2


def lengths(*counts, total=None):
    return np.int32(counts) - 1, np.array(total or max(counts), np.int32)


def sample(*inputs, **attributes):
    return agreement(NAME, *inputs, outputs=3, **HEADS, **attributes)


def keeping_the_rest(q, k, v, keys, values, last, *others):
    """Unless the caller binds the past and the present together, ONNX Runtime clears the rest."""
    y, *present = reference(NAME, 3, do_rotary=1, **HEADS)(q, k, v, keys, values, last, *others)
    is_used = np.arange(keys.shape[2])[:, None] <= last[:, None, None, None]
    return y, *(np.where(is_used, *pair) for pair in zip(present, (keys, values), strict=True))


def of_a_padded_prompt(attend):
    """The results for the padding are not defined."""
    return lambda *inputs: attend(*inputs)[0][:, :2]


def with_norms(q, k, *others):
    *others, q_weight, k_weight = others
    normalized = reference("SimplifiedLayerNormalization", epsilon=0.1)
    q, k = (
        normalized(x.reshape(-1, 16), weight)[0].reshape(x.shape)
        for x, weight in ((q, q_weight), (k, k_weight))
    )
    return reference(NAME, 3, do_rotary=1, **HEADS)(q, k, *others)


PROMPT, STEP = (*qkv(2, 3), None, None, *lengths(3, 3)), (*qkv(2, 1), *cache(2, 4))
plain = node(NAME, **HEADS)
operator(
    NAME,
    sample(*PROMPT, scale=0.4, softcap=0.5),
    sample(*PROMPT, causal=0),
    sample(*qkv(2, 5), *cache(2, 0), *lengths(5, 5), *ANGLES, do_rotary=1, local_window_size=2),
    sample(*STEP, *lengths(5, 5), *ANGLES, do_rotary=1, rotary_interleaved=1, gradient=True),
    sample(*STEP, *lengths(5, 5), *ANGLES, np.int64([[7], [2]]), do_rotary=1),
    sample(T(1, 3, 128), None, None, *cache(1, 2), *lengths(5), *ANGLES, do_rotary=1),
    sample(*PROMPT, *ANGLES, np.int64([[2, 5, 1], [0, 4, 3]]), do_rotary=1),
    sample(*STEP, *lengths(5, 5), None, None, None, T(1, 4, 1, 5), softcap=0.5, smooth_softmax=1),
    sample(*PROMPT, None, None, None, None, T(4), local_window_size=2, gradient=True),
    Sample(
        node(NAME, 3, do_rotary=1, **HEADS),
        keeping_the_rest,
        *(
            *qkv(2, 1),
            *cache(2, 8),
            *lengths(5, 2),
            *ANGLES,
            None,
            T(2, 1, 1, 5),
        ),
        dtypes=(F32,),
    ),
    Sample(
        *(of_a_padded_prompt(f(NAME, 3, **HEADS)) for f in (node, reference)),
        *(*qkv(2, 3), *cache(2, 6), *lengths(3, 2)),
        dtypes=(F32,),
    ),
    Sample(
        node(NAME, 3, do_rotary=1, qk_norm_epsilon=0.1, **HEADS),
        with_norms,
        *(*PROMPT, *ANGLES, *[None] * 5, T(16), T(16)),
        dtypes=(F32,),
    ),
    Refusal(ob.IndexOutOfRangeError, "seqlens_k 5", plain, *STEP, *lengths(5, 6, total=5)),
    Refusal(ob.ShapeError, "no room", plain, *qkv(1, 3), *cache(1, 2), *lengths(2)),
    Refusal(ob.ShapeError, "the past must", plain, *qkv(2, 1), *cache(1, 4), *lengths(5, 5)),
    Refusal(ob.InvalidArgumentError, "cos_cache", node(NAME, do_rotary=1, **HEADS), *PROMPT),
    Refusal(ob.InvalidArgumentError, "k_scale is not supported", plain, *PROMPT, *[None] * 5, T(1)),
    Refusal(ob.GraphError, "'qk_output'", node(NAME, qk_output=1, **HEADS), *PROMPT),
)
