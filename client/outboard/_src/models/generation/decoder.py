"""Streams tokens from a decoder. docs/guides/generate-text.md shows how to use it."""

import contextlib
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from outboard._src.models.generation.ports import Ports
from outboard._src.models.generation.sampling import Sampling, draws_for
from outboard._src.models.generation.stepping import Stepper
from outboard._src.models.model import Model
from outboard._src.ops.arguments import integer, integers
from outboard_protocol.errors import InvalidArgumentError, LimitError


class Decoder:
    """A language model from `ws.load_onnx`, which was exported with its cache.

    `max_length` is the most tokens that the model is made for, with the prompt. `head_size` is
    needed only for a file that leaves it open. Threads may share a decoder.
    """

    def __init__(
        self, model: Model, *, max_length: int | None = None, head_size: int | None = None
    ) -> None:
        if not isinstance(model, Model):
            raise InvalidArgumentError(
                f"a Decoder takes a model from ws.load_onnx, not a {type(model).__name__}"
            )
        self._model = model
        self._max_length = _positive(max_length, "max_length")
        self._head_size = _positive(head_size, "head_size")
        self._stepper = self._new_stepper()

    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: int | Iterable[int] | None = None,
    ) -> Generator[int, None, None]:
        """Yield up to `max_tokens` tokens that continue the prompt, and end before any of `stop`.

        A temperature of 0 takes the likeliest token. Otherwise a token is drawn from the `top_k`
        likeliest, and among those from the fewest that have `top_p` of their probability.
        """
        if not (stepper := self._stepper).ports.is_current():
            stepper = self._stepper = self._new_stepper()
        tokens = self._checked(prompt, stepper.ports.vocabulary)
        sampling = Sampling.checked(temperature, _positive(top_k, "top_k"), top_p)
        if (max_tokens := integer(max_tokens, "max_tokens")) < 0:
            raise InvalidArgumentError(f"max_tokens cannot be {max_tokens}")
        length = stepper.within_limit(len(tokens) + max_tokens)
        stops = set(() if stop is None else integers(stop, "a stop token"))
        return _until(stops, stepper.extend(tokens, length, sampling, draws_for(seed)))

    def _new_stepper(self) -> Stepper:
        ports = Ports(self._model, self._head_size)
        return Stepper(self._model._blobs.executor, ports, self._max_length)

    def _checked(self, prompt: Sequence[int], vocabulary: int | None) -> list[int]:
        if not (tokens := integers(prompt, "a token")):
            raise InvalidArgumentError("the prompt needs at least one token")
        for token in (min(tokens), max(tokens)):
            if token < 0 or (vocabulary and token >= vocabulary):
                raise InvalidArgumentError(f"the model's vocabulary has no token {token}")
        if self._max_length and len(tokens) >= self._max_length:
            raise LimitError(
                f"a prompt of {len(tokens):,} tokens leaves no room within the max_length of "
                f"{self._max_length:,}"
            )
        return tokens


def _positive(setting: Any, name: str) -> int | None:
    if setting is None:
        return None
    if (number := integer(setting, name)) < 1:
        raise InvalidArgumentError(f"{name} must be at least 1, not {number}")
    return number


def _until(stop: set[int], tokens: Generator[int, None, None]) -> Generator[int, None, None]:
    with contextlib.closing(tokens):  # This cancels the steps that were sent ahead.
        for token in tokens:
            if token in stop:
                return
            yield token
