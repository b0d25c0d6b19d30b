import numpy as np

import outboard as ob
from support.ort import agreement, scales, unsigned
from support.table import I32, Refusal, T, node, operator

VECTOR = T(4)
EMBED = "microsoft.EmbedLayerNormalization"
WORDS, SEGMENTS = (T(2, 3, low=0, high=count, dtype=I32) for count in (7, 2))
WITHOUT_SEGMENTS = WORDS, None, T(7, 4), T(5, 4), None, VECTOR, VECTOR
operator(
    EMBED,
    agreement(
        EMBED,
        *(WORDS, SEGMENTS, T(7, 4), T(5, 4), T(2, 4), VECTOR, VECTOR),
        np.int32([[1, 1, 1], [1, 1, 0]]),
        outputs=3,
        gradient=True,
    ),
    agreement(EMBED, *WITHOUT_SEGMENTS, None, np.int32([[4, 0, 2]]), outputs=2, epsilon=0.1),
    Refusal(
        ob.InvalidArgumentError, "together", node(EMBED), WORDS, SEGMENTS, *WITHOUT_SEGMENTS[2:]
    ),
    Refusal(
        ob.IndexOutOfRangeError, "word id 7", node(EMBED), np.int32([[7]]), *WITHOUT_SEGMENTS[1:]
    ),
    Refusal(ob.GraphError, "'gamma' is missing", node(EMBED), *WITHOUT_SEGMENTS[:5]),
)

operator(
    "microsoft.QEmbedLayerNormalization",
    agreement(
        "microsoft.QEmbedLayerNormalization",
        *(
            WORDS,
            SEGMENTS,
            unsigned(7, 4),
            unsigned(5, 4),
            unsigned(2, 4),
            unsigned(4),
            unsigned(4),
        ),
        *(np.int32([[1, 0, 0], [1, 1, 0]]), *[scales()] * 5, *[unsigned()] * 5),
        outputs=2,
    ),
)
