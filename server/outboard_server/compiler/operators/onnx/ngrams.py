"""Counts of n-grams in sequences of integers."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from outboard_kernels.dtypes import FLOAT32, INT64, INTEGERS
from outboard_protocol.errors import InvalidArgumentError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import reductions
from outboard_server.compiler.operators.arguments import require_rank
from outboard_server.compiler.operators.registry import Floats, Ints, operator
from outboard_server.compiler.primitives import Value


@operator("onnx", "TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats = (),
) -> Value:
    """How often each n-gram of the pool is in each row (TF), or whether (IDF), times its weight."""
    p.require_dtype(x, INTEGERS, "integers")
    require_rank(x, 1, 2)
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise InvalidArgumentError(
            "needs 1 <= min_gram_length <= max_gram_length, and max_skip_count >= 0"
        )
    pool = _grams_by_length(pool_int64s, ngram_counts)
    total = sum(map(len, pool))
    if len(ngram_indexes) != total or len(weights) not in (0, total):
        raise InvalidArgumentError(f"needs an index, and any weight, for each of {total} n-grams")
    if min(ngram_indexes, default=-1) < 0:
        raise InvalidArgumentError("ngram_indexes cannot be empty or negative")

    rows = x.astype(INT64) if x.ndim == 2 else p.expand_dims(x.astype(INT64), 0)
    tallies = [
        _tally(rows, grams, max_skip_count)
        if len(grams) and min_gram_length <= length <= max_gram_length
        else p.full((rows.shape[0], len(grams)), 0, INT64)
        for length, grams in enumerate(pool, 1)
    ]
    counts = p.concatenate(tallies, 1)
    values = (counts > 0 if mode == "IDF" else counts).astype(FLOAT32)
    if weights and mode != "TF":
        values = values * p.constant(weights, FLOAT32)
    width = max(ngram_indexes) + 1
    zeros = p.full((rows.shape[0], width), 0, FLOAT32)
    totals = p.scatter(zeros, p.constant(ngram_indexes, INT64), values, 1)
    return totals.reshape(*x.shape[:-1], width)


def _grams_by_length(pool: Ints, starts: Ints) -> list[np.ndarray]:
    """Split the pool into a matrix of 1-grams, one of 2-grams, and so on."""
    tables = []
    for length, (start, end) in enumerate(itertools.pairwise([*starts, len(pool)]), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise InvalidArgumentError(f"ngram_counts does not mark out whole {length}-grams")
        tables.append(np.array(pool[start:end], INT64).reshape(-1, length))
    return tables


def _tally(rows: Value, grams: np.ndarray, max_skip: int) -> Value:
    """Count each gram in each row, with up to `max_skip` items between neighbours."""
    (batch, extent), length = rows.shape, grams.shape[1]
    if extent < length:
        return p.full((batch, len(grams)), 0, INT64)
    gaps = 1 if length == 1 else min(max_skip + 1, (extent - 1) // (length - 1))
    start, gap = p.iota(extent), p.expand_dims(p.iota(gaps) + 1, 1)
    items = [p.gather(rows, p.minimum(start + k * gap, extent - 1), 1) for k in range(length)]
    distinct, places = np.unique(grams, axis=0, return_inverse=True)
    nearest, is_equal = _search(distinct, items)
    hits = is_equal & (start + (length - 1) * gap < extent)
    slots = reductions.positions_along(nearest, 0) * len(distinct) + nearest
    counts = p.scatter(p.full((batch * len(distinct),), 0, INT64), slots, hits, 0)
    return p.gather(counts.reshape(batch, len(distinct)), p.constant(places.ravel(), INT64), 1)


def _search(table: np.ndarray, items: Sequence[Value]) -> tuple[Value, Value]:
    """Bisect for the last sorted row that is not after the items. Also return if it equals them."""
    columns = [p.constant(column.copy()) for column in table.T]

    def compare(row: Value) -> tuple[Value, Value]:
        is_before, is_equal = p.constant(False), p.constant(True)
        for column, item in zip(columns, items, strict=True):
            entry = p.gather(column, row, 0)
            is_before = is_before | (is_equal & (entry < item))
            is_equal = is_equal & p.equal(entry, item)
        return is_before, is_equal

    row = p.zeros_like(items[0])
    for bit in reversed(range((len(table) - 1).bit_length())):
        candidate = p.minimum(row + (1 << bit), len(table) - 1)
        row = p.where(p.bitwise_or(*compare(candidate)), candidate, row)
    return row, compare(row)[1]
