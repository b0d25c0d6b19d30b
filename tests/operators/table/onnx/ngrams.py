import outboard as ob
from support import ort
from support.table import I64, Refusal, T, node, operator

NAME = "TfIdfVectorizer"
POOL = {
    "pool_int64s": [2, 0, *(1, 1), *(0, 2), *(2, 1), *(0, 1), *(7, 7), *(2, 0, 1), *(0, 0, 0)],
    "ngram_counts": [0, 2, 12],
    "ngram_indexes": list(range(9)),
    "min_gram_length": 1,
    "max_gram_length": 3,
    "max_skip_count": 2,
    "mode": "TF",
}
WEIGHTED = POOL | {"weights": [k / 4 for k in range(9)]}
ROWS = T(3, 12, low=0, high=3, dtype=I64)


def refusal(message, **changes):
    return Refusal(ob.InvalidArgumentError, message, node(NAME, **POOL | changes), ROWS)


operator(
    f"onnx.{NAME}",
    ort.agreement(NAME, ROWS, **POOL | {"ngram_indexes": list(range(10, 1, -1))}),
    ort.agreement(NAME, ROWS, **WEIGHTED | {"mode": "IDF", "min_gram_length": 2}),
    ort.agreement(NAME, T(2, low=0, high=3, dtype=I64), **WEIGHTED | {"mode": "TFIDF"}),
    refusal("whole 2-grams", ngram_counts=[0, 2, 11]),
    refusal("each of 9 n-grams", ngram_indexes=[0]),
    refusal("min_gram_length", min_gram_length=0),
)
