"""The attention primitive, as the compiler and both devices see it.

A query's scores are `scale * q @ k.mT`. They are capped, replaced by `fill` where the mask is
false, and added to the bias, in that order. Keys outside the query's band or beyond its example's
length are hidden. Dropout zeroes some of the softmax's weights, which then multiply the values.

"attention" gives that product, and the log-sum-exp of each query's scores. "attention_gradient"
takes those two and the product's gradient before its operands. It gives the gradients of the
queries, the keys and the values, and that of the bias if it has a fourth result.
"""

import math
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# Like any other dropout, attention's compares this many leading bits of a word with its rate.
DROPOUT_BITS = 24


class Operands(NamedTuple, Generic[T]):
    """The operands, of which an instruction has those that its parameter `given` names."""

    q: T  # (batch, heads, queries, width)
    k: T  # (batch, groups, keys, width), where neighbouring heads share a group
    v: T  # (batch, groups, keys, value width)
    mask: T | None = None  # This and the bias have four axes, and broadcast to the scores.
    bias: T | None = None
    offsets: T | None = None  # for each example, what is added to its queries' positions
    lengths: T | None = None  # for each example, how many of the keys count
    draw: T | None = None  # This has a random word for each score, in row-major order.
    rate: T | None = None  # of dropout
    log_sum_seed: T | None = None  # for "attention_gradient", the gradient of the log-sum-exp

    @property
    def given(self) -> dict[str, T]:
        return {name: x for name, x in zip(self._fields, self, strict=True) if x is not None}


def named(given: Iterable[str], operands: Iterable[T]) -> Operands[T]:
    return Operands(**dict(zip(given, operands, strict=True)))


class Scoring(NamedTuple):
    """How scores are made. The band is where a key's position less the query's is within bounds."""

    scale: float
    softcap: float = 0.0  # If not 0, a score s becomes softcap * tanh(s / softcap).
    fill: float = -math.inf
    lowest: int | None = None
    highest: int | None = None  # 0 for causal attention

    def keys_in_band(self, queries: slice, offset: int, keys: int) -> slice:
        """Return a range of the keys that has all those in the queries' bands, and is not empty."""
        start = 0 if self.lowest is None else queries.start + offset + self.lowest
        stop = keys if self.highest is None else queries.stop + offset + self.highest
        start = max(0, min(start, keys - 1))
        return slice(start, max(start + 1, min(stop, keys)))
