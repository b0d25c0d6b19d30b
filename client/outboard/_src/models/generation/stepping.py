"""The steps that extend a text, one for each token.

The keys and values of earlier tokens, the cache, lie in eager tensors that each step updates in
place. A step also samples its token and leaves it for the next, so the client only sends steps
ahead and reads their tokens.
"""

import contextlib
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from outboard._src import ops
from outboard._src.eager.tensor import Executor
from outboard._src.function import Function
from outboard._src.models.generation.ports import Padding, Ports
from outboard._src.models.generation.sampling import Sampling
from outboard._src.tensor import Tensor, entered
from outboard_protocol.errors import IndexOutOfRangeError, LimitError, ShapeError

# A model builds a mask of its new tokens by all tokens, so a long prompt goes in such parts.
_PROMPT_PART = 512
_SMALLEST_STEP = 128
_LOOKAHEAD = 64  # A new size of cache needs a plan, so it must last for this many tokens.


class _Room(NamedTuple):
    """The size of the cache's buffers, which is fixed so that a GPU can replay one CUDA graph."""

    margin: int  # the unused positions before the first token
    capacity: int  # in tokens


class Stepper:
    """The traced functions for one version of a model."""

    def __init__(self, executor: Executor, ports: Ports, max_length: int | None) -> None:
        self.ports = ports
        self._executor = executor
        self._max_length = max_length
        self._prefill = Function(executor, self._trace_prefill)
        self._enlarge = Function(executor, _enlarge)
        self._step = Function(executor, self._trace_step)

    def within_limit(self, length: int) -> int:
        return length if self._max_length is None else min(length, self._max_length)

    def extend(
        self, tokens: list[int], length: int, sampling: Sampling, draw_at: Callable[[int], float]
    ) -> Generator[int, None, None]:
        """Add to the tokens until there are `length`, and yield each new one."""
        padding = self.ports.padding
        try:
            if padding == "before":
                # Near its limit, a model with a mask of a fixed size has no room for the padding.
                with contextlib.suppress(ShapeError):
                    yield from self._extend(tokens, length, sampling, draw_at, padding)
                padding = None
            yield from self._extend(tokens, length, sampling, draw_at, padding)
        except (IndexOutOfRangeError, ShapeError) as error:
            raise LimitError(f"the model cannot take {len(tokens):,} tokens: {error}") from None

    def _extend(
        self,
        tokens: list[int],
        length: int,
        sampling: Sampling,
        draw_at: Callable[[int], float],
        padding: Padding,
    ) -> Generator[int, None, None]:
        if len(tokens) >= length:
            return
        cache, room = self._cache_for(tokens[:-1]), _Room(0, 0)  # It always lacks the last token.
        while len(tokens) < length:
            old, room = room, self._room_for(min(len(tokens) + _LOOKAHEAD, length - 1), padding)
            history = self._uploaded(tokens + [0] * (room.capacity + 1 - len(tokens)))
            history, cache = self._enlarge(history, cache, old.margin, *room)
            batches = (
                (
                    _mask(n, room, padding),
                    np.int64(n),
                    np.int64(room.margin + n),
                    draw_at(n),
                    *sampling,
                )
                for n in range(len(tokens) - 1, min(room.capacity, length - 1))
            )
            with self._step._map_carrying([history, *cache], batches) as steps:
                for _, token in steps:
                    tokens.append(int(token))
                    yield tokens[-1]

    def _cache_for(self, tokens: list[int]) -> list[Any]:
        cache: list[Any] = self.ports.empty_cache
        # With its cache, a model that has a branch for that may take only one token at a time.
        size = max(1, len(tokens)) if self.ports.has_cache_branch else _PROMPT_PART
        for start in range(0, len(tokens), size):
            part = tokens[start : start + size]
            positions = np.arange(start + len(part))
            cache = self._prefill(self._uploaded(part), positions >= 0, positions[start:], cache)
        return cache

    def _uploaded(self, tokens: list[int]) -> Tensor:
        with entered(self._executor):
            return ops.asarray(np.array(tokens, np.int64))

    def _room_for(self, length: int, padding: Padding) -> _Room:
        """Round a length up, by steps of 128 at first and later by four steps for each doubling."""
        step = max(_SMALLEST_STEP, (1 << (length - 1).bit_length()) // 8)
        # The model is shown the last positions up to its token, which may start before the first.
        margin = step + _LOOKAHEAD if padding == "before" else 0
        return _Room(margin, self.within_limit(-(-length // step) * step))

    def _trace_prefill(
        self, tokens: Tensor, mask: Tensor, positions: Tensor, past: list[Tensor]
    ) -> list[Tensor]:
        """Return the cache after these tokens. Their logits are not needed, and so not computed."""
        return self.ports.call(tokens, mask, positions, past, True)[1]

    def _trace_step(
        self,
        state: list[Tensor],
        mask: Tensor,
        position: Tensor,
        slot: Tensor,
        draw: Tensor,
        *sampling: Any,
    ) -> tuple[list[Tensor], Tensor]:
        """Put the token at `position` into the cache at `slot`, and sample the next."""
        history, *cache = state
        inputs = history[position][None], mask, position[None]
        if self.ports.padding == "after":
            logits, cache = self.ports.call(*inputs, cache, False)
        else:
            width = mask.shape[0] - 1
            past = [ops.dynamic_slice(x, slot - width, width, axis=2) for x in cache]
            logits, present = self.ports.call(*inputs, past, False)
            cache = [
                ops.dynamic_update_slice(x, new[:, :, -1:], slot, axis=2)
                for x, new in zip(cache, present, strict=True)
            ]
        token = Sampling(*sampling).choose(logits, draw)
        return [ops.dynamic_update_slice(history, token[None], position + 1), *cache], token


def _mask(position: int, room: _Room, padding: Padding) -> np.ndarray:
    """Return which of the positions that the model sees are in use."""
    is_used = np.arange(room.capacity if padding else position + 1) <= position
    return is_used[::-1] if padding == "before" else is_used


def _enlarge(
    history: Tensor, cache: list[Tensor], old_margin: int, margin: int, capacity: int
) -> tuple[Tensor, list[Tensor]]:
    def moved(x: Tensor) -> Tensor:
        empty = ops.zeros((*x.shape[:2], margin + capacity, x.shape[3]), x.dtype)
        return ops.dynamic_update_slice(empty, x[:, :, old_margin:], margin, axis=2)

    return history, list(map(moved, cache))
