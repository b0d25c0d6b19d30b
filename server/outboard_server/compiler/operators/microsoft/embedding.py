"""BERT's first layer, which sums embeddings and normalises them."""

from collections.abc import Sequence

from outboard_kernels.dtypes import INT32
from outboard_protocol.errors import InvalidArgumentError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import norms
from outboard_server.compiler.operators.arguments import require_rank, require_same_shape, scalar
from outboard_server.compiler.operators.onnx.normalization import layer_normalization
from outboard_server.compiler.operators.onnx.quantization import dequantize_linear
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("microsoft", "EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # This serves only ONNX Runtime's inference of shapes.
) -> list[Value]:
    """LayerNormalization of a sum of embeddings; also each row's count in `mask`, and that sum."""
    tables = word_embedding, position_embedding, segment_embedding
    total = _total(_rows(tables, input_ids, position_ids, segment_ids))
    y, dtype = layer_normalization(total, gamma, beta, epsilon=epsilon)[0], p.floating(gamma).dtype
    return [y.astype(dtype), _token_counts(mask, input_ids), total.astype(dtype)]


@operator("microsoft", "QEmbedLayerNormalization")
def q_embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero_point: Value,
    position_zero_point: Value,
    segment_zero_point: Value | None,
    gamma_zero_point: Value,
    beta_zero_point: Value,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    """EmbedLayerNormalization with quantized weights."""
    tables = word_embedding, position_embedding, segment_embedding
    scales = word_scale, position_scale, segment_scale
    zero_points = word_zero_point, position_zero_point, segment_zero_point
    rows = _rows(tables, input_ids, None, segment_ids)
    total = _total(list(map(_dequantized, rows, scales, zero_points)))
    gamma = _dequantized(gamma, gamma_scale, gamma_zero_point)
    beta = _dequantized(beta, beta_scale, beta_zero_point)
    y = layer_normalization(total, gamma, beta, epsilon=epsilon)[0]
    return [y, _token_counts(mask, input_ids)]


def _rows(
    tables: Sequence[Value | None], words: Value, positions: Value | None, segments: Value | None
) -> list[Value]:
    """Return each token's rows in the tables of words, of positions and perhaps of segments."""
    require_rank(words, 2)
    positions = p.iota(words.shape[1]) if positions is None else positions
    named = {"word id": words, "position id": positions, "segment id": segments}
    rows = []
    for table, (noun, ids) in zip(tables, named.items(), strict=True):
        if table is not None and ids is not None:
            require_rank(table, 2)
            rows.append(p.gather(table, p.checked_indices(ids, table.shape[0], False, noun), 0))
        elif table is not ids:
            raise InvalidArgumentError("segment_ids and segment_embedding must come together")
    return rows


def _total(rows: Sequence[Value]) -> Value:
    total = p.widened(rows[0])
    for term in rows[1:]:
        total = norms.affine(total, None, term)
    return total


def _token_counts(mask: Value | None, input_ids: Value) -> Value:
    mask = p.zeros_like(input_ids) if mask is None else mask
    require_same_shape(input_ids, mask)
    return p.equal(mask, 1).astype(INT32).sum(1)


def _dequantized(x: Value, scale: Value | None, zero_point: Value | None) -> Value:
    if scale is None:
        raise InvalidArgumentError("segment_embedding needs its scale")
    return dequantize_linear(x, scalar(scale, "a scale"), zero_point)
