"""Chooses the next token from a decoder's logits, on the server."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from outboard._src import ops
from outboard._src.ops.arguments import integer
from outboard._src.tensor import Tensor
from outboard_protocol.errors import InvalidArgumentError


class Sampling(NamedTuple):
    """None switches a setting off. A traced function gets the floats as tensors."""

    temperature: Any = None
    top_k: int | None = None
    top_p: Any = None

    @classmethod
    def checked(cls, temperature: float, top_k: int | None, top_p: float | None) -> Self:
        if not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
            raise InvalidArgumentError(
                f"the temperature must be a finite number of 0 or more, not {temperature!r:.80}"
            )
        if not (top_p is None or (isinstance(top_p, Real) and 0 < top_p <= 1)):
            raise InvalidArgumentError(f"top_p must be above 0 and at most 1, not {top_p!r:.80}")
        if temperature == 0:
            return cls()
        return cls(float(temperature), top_k, None if top_p is None or top_p == 1 else float(top_p))

    def choose(self, logits: Tensor, draw: Tensor) -> Tensor:
        """Return the token at which the cumulative probability reaches `draw`, in (0, 1]."""
        ops.check(ops.isfinite(logits.max()), "the model's logits are not finite")
        if self.temperature is None:
            return logits.argmax()
        if self.top_k is None and self.top_p is None:
            return self._invert(logits, draw)
        likeliest = ops.argsort(logits, descending=True)[: self.top_k]
        return likeliest[self._invert(logits[likeliest], draw)]

    def _invert(self, logits: Tensor, draw: Tensor) -> Tensor:
        # A running sum in float32 would stop growing long before the end of a large vocabulary.
        logits = logits.astype(np.float64)
        totals = ops.cumsum(ops.exp((logits - logits.max()) / self.temperature))
        total = totals[-1]
        if self.top_p is not None:
            total = totals[(totals < self.top_p * total).sum()]
        return (totals < draw * total).sum()


def draws_for(seed: int | None) -> Callable[[int], float]:
    """Return the draw for each position of a text, however far ahead its steps are sent."""
    if seed is not None and (seed := integer(seed, "the seed")) < 0:
        raise InvalidArgumentError(f"the seed cannot be {seed}")
    entropy = np.random.SeedSequence(seed).generate_state(4).tolist()
    return lambda position: 1 - np.random.default_rng([*entropy, position]).random()
