"""Ways to tell attention where its tokens stand."""

import math
from typing import Literal

from outboard_kernels.dtypes import INT64
from outboard_protocol.errors import InvalidArgumentError, ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import arranging
from outboard_server.compiler.maths.attention import join_heads, split_heads
from outboard_server.compiler.operators.arguments import (
    read_int,
    require_rank,
    require_same_shape,
    require_shape,
)
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


def rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turn pairs of elements of (batch, heads, length, width) by the angles of their positions.

    A pair is two neighbours if `interleaved`, and else one element from each half. The tables have
    a column for each pair, and elements beyond those stay as they are.
    """
    require_rank(cos, 2)
    require_same_shape(cos, sin)
    (batch, heads, length, width), (longest, pairs) = x.shape, cos.shape
    if 2 * pairs > width:
        raise ShapeError(f"the table {cos} has more than one angle for each pair in a head of {x}")
    if positions.shape not in ((length,), (1, length), (batch, length)):
        raise ShapeError(f"needs {batch} rows of {length} positions, and got {positions}")
    rows = p.checked_indices(positions, longest, wrap=False, noun="position")
    # The axis of a pair's two members comes after that of the pairs, or before it.
    axis, grid = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    cos, sin = (p.expand_dims(p.gather(table, rows, 0), (-4, axis)) for table in (cos, sin))
    turning, rest = p.split(x, [2 * pairs, width - 2 * pairs], 3)
    members = p.widened(turning).reshape(batch, heads, length, *grid)
    partners = p.slice_along(members, axis, None, None, -1)
    signs = p.constant([-1, 1] if interleaved else [[-1], [1]], members.dtype)
    turned = p.reshape(members * cos + partners * (signs * sin), turning.shape).astype(x.dtype)
    return turned if width == 2 * pairs else p.concatenate([turned, rest], 3)


@operator("microsoft", "RotaryEmbedding")
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: bool = False,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Turns each head by the angles of its position. A single position is that of the first."""
    if scale != 1:
        raise InvalidArgumentError(f"a scale other than 1 is not supported: {scale}")
    require_rank(x, 3, 4)
    require_rank(cos_cache, 2)
    turning = rotary_embedding_dim or 2 * cos_cache.shape[1]
    require_shape(cos_cache, (cos_cache.shape[0], turning // 2), "cos_cache")
    if x.ndim == 3 and rotary_embedding_dim and not num_heads:
        raise InvalidArgumentError("rotary_embedding_dim needs num_heads")
    heads = x if x.ndim == 4 else split_heads(x, num_heads or x.shape[2] // max(1, turning))
    if position_ids.shape in ((), (1,)):
        position_ids = position_ids + p.iota(heads.shape[2])
    y = rotated(heads, position_ids, cos_cache, sin_cache, interleaved)
    return y if x.ndim == 4 else join_heads(y)


@operator("microsoft", "RelativePositionBias")
def relative_position_bias(
    table: Value,
    query_length: Value,
    key_length: Value,
    *,
    max_distance: int,
    is_bidirectional: bool = False,
) -> Value:
    """T5's bias for each head, query and key. The table (buckets, heads) is column-major."""
    require_rank(table, 2)
    buckets, heads = table.shape
    # Half of a direction's buckets hold one distance each, and the rest ever more of them.
    each_way = buckets // 2 if is_bidirectional else buckets
    exact = each_way // 2
    if not 0 < exact < max_distance:
        raise InvalidArgumentError(f"{buckets} buckets cannot cover a distance of {max_distance}")
    queries, keys = read_int(query_length, "query_length"), read_int(key_length, "key_length")
    lead = arranging.diagonal_offsets(queries, keys)
    distance = abs(lead) if is_bidirectional else p.maximum(-lead, 0)
    growth = p.log(distance / exact) / math.log(max_distance / exact) * (each_way - exact)
    far = p.minimum(exact + growth.astype(INT64), each_way - 1)
    bucket = p.where(distance < exact, distance, far)
    if is_bidirectional:
        bucket += p.where(lead > 0, each_way, 0)
    return p.gather(table.reshape(1, heads, buckets), bucket, 2)
