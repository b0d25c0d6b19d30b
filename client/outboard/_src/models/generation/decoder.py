"""Streams tokens from a decoder. docs/guides/generate-text.md shows how to use it.

The keys and values of earlier tokens, the cache, lie in eager tensors that each step updates in
place. A step also samples its token and leaves it for the next, so the client only sends steps
ahead and reads their tokens.
"""

import contextlib
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from outboard._src import ops
from outboard._src.function import Function
from outboard._src.models.generation.ports import Ports
from outboard._src.models.generation.sampling import Sampling
from outboard._src.models.model import Model
from outboard._src.ops.arguments import integer, integers
from outboard._src.tensor import Tensor, entered
from outboard_protocol.errors import IndexOutOfRangeError, InvalidArgumentError, LimitError

_SMALLEST_STEP = 128
_LOOKAHEAD = 64  # A new size of cache needs a plan, so it must last for this many tokens.


class _Room(NamedTuple):
    """The size of the cache's buffers, which is fixed so that a GPU can replay one CUDA graph."""

    margin: int  # the unused positions before the first token
    capacity: int  # in tokens


class Decoder:
    """A language model from `ws.load_onnx`, which was exported with its cache.

    `max_length` is the most tokens that the model is made for, with the prompt. `head_size` is
    needed only for a file that leaves it open. Threads may share a decoder.
    """

    def __init__(
        self, model: Model, *, max_length: int | None = None, head_size: int | None = None
    ) -> None:
        self._ports = Ports(model, None if head_size is None else integer(head_size, "head_size"))
        self._max_length = None if max_length is None else integer(max_length, "max_length")
        self._executor = executor = model._blobs.executor
        self._prefill = Function(executor, self._trace_prefill)
        self._enlarge = Function(executor, _enlarge)
        self._step = Function(executor, self._trace_step)

    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: int | Iterable[int] = (),
    ) -> Generator[int, None, None]:
        """Yield up to `max_tokens` tokens that continue the prompt, and end before any of `stop`.

        A temperature of 0 takes the likeliest token. Otherwise a token is drawn from the `top_k`
        likeliest, and among those from the fewest that have `top_p` of their probability.
        """
        tokens, sampling = self._checked(prompt), Sampling.checked(temperature, top_k, top_p)
        if (max_tokens := integer(max_tokens, "max_tokens")) < 0:
            raise InvalidArgumentError(f"max_tokens cannot be {max_tokens}")
        if seed is not None and integer(seed, "the seed") < 0:
            raise InvalidArgumentError(f"the seed cannot be {seed}")
        length = self._within_limit(len(tokens) + max_tokens)
        continuation = self._continue(tokens, length, sampling, np.random.default_rng(seed))
        return _until(set(integers(stop, "a stop token")), continuation)

    def _checked(self, prompt: Sequence[int]) -> list[int]:
        tokens, vocabulary = integers(prompt, "a token"), self._ports.vocabulary
        if not tokens:
            raise InvalidArgumentError("the prompt needs at least one token")
        for token in (min(tokens), max(tokens)):
            if token < 0 or (vocabulary and token >= vocabulary):
                raise InvalidArgumentError(f"the model's vocabulary has no token {token}")
        if self._within_limit(len(tokens) + 1) <= len(tokens):
            raise LimitError(
                f"a prompt of {len(tokens):,} tokens leaves no room within the max_length of "
                f"{self._max_length:,}"
            )
        return tokens

    def _within_limit(self, length: int) -> int:
        return length if self._max_length is None else min(length, self._max_length)

    def _continue(
        self, tokens: list[int], length: int, sampling: Sampling, random: np.random.Generator
    ) -> Generator[int, None, None]:
        """Add to the tokens until there are `length`. The cache always lacks the last of them."""
        cache: list[Any] = self._ports.empty_cache
        room = _Room(0, 0)
        try:
            if 1 < len(tokens) < length:
                cache = self._prefill(self._uploaded(tokens[:-1]))
            while len(tokens) < length:
                old, room = room, self._room_for(min(len(tokens) + _LOOKAHEAD, length - 1))
                history = self._uploaded(tokens + [0] * (room.capacity + 1 - len(tokens)))
                history, cache = self._enlarge(history, cache, old.margin, *room)
                batches = (
                    (self._mask(n, room), np.int64(n), np.int64(room.margin + n), draw, *sampling)
                    for n in range(len(tokens) - 1, min(room.capacity, length - 1))
                    for draw in [1 - random.random()]
                )
                with self._step._map_carrying([history, *cache], batches) as steps:
                    for _, token in steps:
                        tokens.append(int(token))
                        yield tokens[-1]
        except IndexOutOfRangeError as error:
            raise LimitError(f"the model cannot take {len(tokens):,} tokens: {error}") from None

    def _uploaded(self, tokens: list[int]) -> Tensor:
        with entered(self._executor):
            return ops.asarray(np.array(tokens, np.int64))

    def _room_for(self, length: int) -> _Room:
        """Round a length up, by steps of 128 at first and later by four steps for each doubling."""
        step = max(_SMALLEST_STEP, (1 << (length - 1).bit_length()) // 8)
        # The model is shown the last positions up to its token, which may start before the first.
        margin = step + _LOOKAHEAD if self._ports.padding == "before" else 0
        return _Room(margin, self._within_limit(-(-length // step) * step))

    def _mask(self, position: int, room: _Room) -> np.ndarray:
        """Return which of the positions that the model sees are in use."""
        is_used = np.arange(room.capacity if self._ports.padding else position + 1) <= position
        return is_used[::-1] if self._ports.padding == "before" else is_used

    def _trace_prefill(self, tokens: Tensor) -> list[Tensor]:
        """Return the cache for these tokens. Their logits are not needed, and so not computed."""
        mask = ops.ones_like(tokens)
        return self._ports.call(tokens, mask, mask.cumsum() - 1, self._ports.empty_cache, True)[1]

    def _trace_step(
        self,
        state: list[Tensor],
        mask: Tensor,
        position: Tensor,
        slot: Tensor,
        draw: Tensor,
        *sampling: Any,
    ) -> tuple[list[Tensor], Tensor]:
        """Put the token at `position` into the cache at `slot`, and sample the next.

        A step reads only what earlier steps wrote, so it does no harm if it runs twice.
        """
        history, *cache = state
        inputs = history[position][None], mask, position[None]
        if self._ports.padding == "after":
            logits, cache = self._ports.call(*inputs, cache, False)
        else:
            width = mask.shape[0] - 1
            past = [ops.dynamic_slice(x, slot - width, width, axis=2) for x in cache]
            logits, present = self._ports.call(*inputs, past, False)
            cache = [
                ops.dynamic_update_slice(x, new[:, :, -1:], slot, axis=2)
                for x, new in zip(cache, present, strict=True)
            ]
        token = Sampling(*sampling).choose(logits, draw)
        return [ops.dynamic_update_slice(history, token[None], position + 1), *cache], token


def _enlarge(
    history: Tensor, cache: list[Tensor], old_margin: int, margin: int, capacity: int
) -> tuple[Tensor, list[Tensor]]:
    def moved(x: Tensor) -> Tensor:
        empty = ops.zeros((*x.shape[:2], margin + capacity, x.shape[3]), x.dtype)
        return ops.dynamic_update_slice(empty, x[:, :, old_margin:], margin, axis=2)

    return history, list(map(moved, cache))


def _until(stop: set[int], tokens: Generator[int, None, None]) -> Generator[int, None, None]:
    with contextlib.closing(tokens):  # This cancels the steps that were sent ahead.
        for token in tokens:
            if token in stop:
                return
            yield token
