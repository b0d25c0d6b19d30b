import numpy as np

import outboard as ob
from support.ort import agreement
from support.servers import need_module
from support.table import Refusal, Sample, T, node, operator

ROTARY, ANGLES = "microsoft.RotaryEmbedding", [T(6, 2)] * 2
POSITIONS = np.int64([[0, 1, 2], [5, 3, 3]])
operator(
    ROTARY,
    agreement(ROTARY, T(2, 3, 8), POSITIONS, *ANGLES, gradient=True),
    agreement(ROTARY, T(2, 2, 3, 4), np.int64([2]), *ANGLES, interleaved=1, gradient=True),
    agreement(ROTARY, T(2, 3, 12), POSITIONS, *ANGLES, num_heads=2, rotary_embedding_dim=4),
    Refusal(
        ob.IndexOutOfRangeError, "position 6", node(ROTARY), T(2, 3, 4), POSITIONS + 1, *ANGLES
    ),
    Refusal(ob.ShapeError, "2 rows of 4 positions", node(ROTARY), T(2, 4, 4), POSITIONS, *ANGLES),
    Refusal(
        ob.InvalidArgumentError, "scale", node(ROTARY, scale=2.0), T(2, 3, 4), POSITIONS, *ANGLES
    ),
)


def bias_of_t5(is_bidirectional):
    """ONNX Runtime has this operator only on a GPU."""

    def expected(table, queries, keys):
        layer = need_module("transformers.models.t5.modeling_t5").T5Attention
        lead = need_module("torch").tensor(np.arange(keys) - np.arange(queries)[:, None])
        buckets = layer._relative_position_bucket(lead, is_bidirectional, len(table), 20)
        return table.reshape(1, *table.shape[::-1])[:, :, buckets.numpy()]

    ours = node(
        "microsoft.RelativePositionBias", max_distance=20, is_bidirectional=is_bidirectional
    )
    return Sample(ours, expected, T(8, 2), np.int64(25), np.int64(25))


operator("microsoft.RelativePositionBias", bias_of_t5(True), bias_of_t5(False))
