import numpy as np

import outboard as ob
from support.ort import agreement, reference, scales, unsigned
from support.table import F32, Refusal, Sample, T, node, operator

ATTENTION = "microsoft.Attention"
LAYER = T(2, 3, 5), T(5, 12, low=-1, high=1), T(12)
PAST = T(2, 2, 2, 2, 2)
PADDING = np.int32([[0, 1, 1, 1, 1], [1, 1, 1, 1, 0]])


def attention(*inputs, **attributes):
    return agreement(ATTENTION, *inputs, num_heads=2, **attributes)


def in_buffer(buffer, present):
    return np.concatenate([present, buffer[..., present.shape[-2] :, :]], -2)


def without_the_buffer(x, weight, bias, mask, past, attention_bias, filled):
    inputs = x, weight, bias, mask, past[..., :filled, :], attention_bias
    y, present = reference(ATTENTION, 2, num_heads=2, unidirectional=1)(*inputs)
    return y, in_buffer(past, present)


def with_rows_of_the_square(x, weight, bias, square, past):
    return reference(ATTENTION, 2, num_heads=2)(x, weight, bias, square[:, 0, 2:5, :5], past)


operator(
    ATTENTION,
    attention(*LAYER, PADDING, PAST, outputs=2, unidirectional=1, gradient=True),
    attention(*LAYER, np.int32([3, 1]), None, T(1, 2, 3, 3), qkv_hidden_sizes=[2, 2, 8], scale=0.3),
    attention(*LAYER, np.int32([3, 2, 1, 0]), mask_filter_value=-1.0),
    attention(*LAYER, np.int32([np.eye(3), np.tri(3)]), outputs=2),
    attention(*LAYER, np.int32([[1]])),
    Sample(
        node(ATTENTION, 2, num_heads=2, unidirectional=1, past_present_share_buffer=1),
        without_the_buffer,
        *(*LAYER, PADDING, T(2, 2, 2, 7, 2), None, np.int32(2)),
        dtypes=(F32,),
    ),
    Sample(
        node(ATTENTION, 2, num_heads=2),
        with_rows_of_the_square,
        *(*LAYER, np.int32([[np.tri(6)], [1 - np.eye(6)]]), PAST),
        dtypes=(F32,),
    ),
    Refusal(ob.ShapeError, "ends and starts", node(ATTENTION, num_heads=2), *LAYER, PADDING[0]),
    Refusal(ob.ShapeError, "only in length", node(ATTENTION, num_heads=1), *LAYER, None, PAST),
    Refusal(
        ob.GraphError, "'do_rotary' must be 0", node(ATTENTION, num_heads=2, do_rotary=1), *LAYER
    ),
)
operator(
    "microsoft.QAttention",
    agreement(
        "microsoft.QAttention",
        *(unsigned(2, 3, 5), unsigned(5, 12), T(12), np.float32(0.004), scales(12), PADDING),
        *(unsigned(), unsigned(12), PAST),
        outputs=2,
        num_heads=2,
        unidirectional=1,
    ),
)

MULTI_HEAD = "microsoft.MultiHeadAttention"
QKV, CACHE = [T(2, 3, 4)] * 3, [T(2, 2, 2, 2)] * 2


def multi_head(*inputs, **attributes):
    return agreement(MULTI_HEAD, *inputs, num_heads=2, **attributes)


def unpacked(query, key=None, value=None, bias=None):
    """ONNX Runtime takes packed inputs only on a GPU."""
    packed = np.moveaxis(query if key is None else key, 3, 0)
    parts = [query, *packed.reshape(*packed.shape[:3], -1)][-3:]
    return reference(MULTI_HEAD, num_heads=2)(*parts, bias)


def without_the_buffers(*inputs):
    *others, keys, values, filled = inputs
    past = keys[:, :, :filled], values[:, :, :filled]
    y, *present = reference(MULTI_HEAD, 3, num_heads=2)(*others, *past)
    return y, *map(in_buffer, (keys, values), present)


multi_head_node = node(MULTI_HEAD, num_heads=2)
operator(
    MULTI_HEAD,
    multi_head(
        *QKV, T(12), PADDING, T(2, 1, 3, 5), *CACHE, outputs=3, unidirectional=1, gradient=True
    ),
    multi_head(T(2, 3, 4), T(2, 5, 4), T(2, 5, 6), T(14), np.int32([5, 2]), scale=0.3),
    multi_head(T(2, 1, 4), *CACHE, T(12), unidirectional=1),
    multi_head(*QKV, None, None, T(1, 2, 3, 5), *CACHE, outputs=4),
    Sample(multi_head_node, unpacked, T(2, 3, 2, 3, 2), None, None, T(12), dtypes=(F32,)),
    Sample(multi_head_node, unpacked, T(2, 3, 4), T(2, 5, 2, 2, 2), dtypes=(F32,)),
    Sample(
        node(MULTI_HEAD, 3, num_heads=2),
        without_the_buffers,
        *(*QKV, None, None, None, *[T(2, 2, 6, 2)] * 2, np.int32(1)),
        dtypes=(F32,),
    ),
    Refusal(ob.ShapeError, r"\(batch, length, 2, 3, width\)", multi_head_node, QKV[0]),
    Refusal(ob.InvalidArgumentError, "together", multi_head_node, *QKV, *[None] * 3, CACHE[0]),
    Refusal(
        ob.InvalidArgumentError, "cache_indirection", multi_head_node, *QKV, *[None] * 6, PADDING
    ),
)
