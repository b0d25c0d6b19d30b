"""Reads from a model's inputs and outputs how to call it as a decoder."""

from collections.abc import Sequence
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np

from outboard._src import ops
from outboard._src.models.model import Model
from outboard._src.tensor import Tensor
from outboard_protocol.errors import StaleGraphError, UnsupportedError, quoted
from outboard_protocol.graph import walk

_PAST, _PRESENT = "past_key_values.", "present."
_BESIDE_THE_CACHE = (
    "input_ids", "attention_mask", "position_ids", "use_cache_branch", "num_logits_to_keep"
)  # fmt: skip

# Where a model takes unused positions in its cache, or None if it cannot skip any.
Padding: TypeAlias = Literal["before", "after"] | None


class Ports:
    """A decoder, as a function from tokens and a cache to logits and a longer cache.

    The cache is a list of tensors of the shape (1, heads, positions, head size).
    """

    def __init__(self, model: Model, head_size: int | None) -> None:
        self._model = model
        self._definition = definition = model._current()
        self._inputs, outputs = definition.signature.inputs, definition.signature.outputs
        self._past = [name for name in self._inputs if name.startswith(_PAST)]
        self._present = [_PRESENT + name.removeprefix(_PAST) for name in self._past]
        if "input_ids" not in self._inputs:
            self._refuse("it has no input 'input_ids'")
        if not self._past:
            self._refuse(f"it has no inputs '{_PAST}*'; export it with its cache")
        for name in self._inputs:
            if name not in (*_BESIDE_THE_CACHE, *self._past):
                self._refuse(f"it needs the input {quoted(name)}")
        for name in ("logits", *self._present):
            if name not in outputs:
                self._refuse(f"it has no output {quoted(name)}")

        self.empty_cache = [self._empty(name, head_size) for name in self._past]
        *_, width = outputs["logits"].shape or [None]
        self.vocabulary = width if isinstance(width, int) else None
        self.has_cache_branch = "use_cache_branch" in self._inputs
        # A model may declare an input and never read it, and count its cache's length instead.
        used = definition.inputs_read()
        self.padding: Padding = None
        if "attention_mask" in used:
            if any(node.operator == "GroupQueryAttention" for node in walk(definition.graph.nodes)):
                # That operator counts the mask's ones, and itself writes its token into the cache.
                self.padding = "after"
            elif "position_ids" in used:
                # The distances between tokens then stay as they are, which a sliding window needs.
                self.padding = "before"

    def is_current(self) -> bool:
        """Ask the server whether the model is still the one that these were read from."""
        return self._model._current().version == self._definition.version

    def call(
        self, tokens: Tensor, mask: Tensor, positions: Tensor, past: Sequence[Any], is_first: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the last token's logits, and the new cache. Only the cache has a batch axis."""
        if not self.is_current():
            raise StaleGraphError(f"the model {quoted(self._model.name)} was replaced in mid-text")
        offered = {
            "input_ids": tokens[None],
            "attention_mask": mask[None],
            "position_ids": positions[None],
            "use_cache_branch": np.array([not is_first]),
            "num_logits_to_keep": np.array(1),
        }
        inputs = {
            name: ops.asarray(value, self._inputs[name].dtype)
            for name, value in offered.items()
            if name in self._inputs
        }
        outputs = self._model(**inputs, **dict(zip(self._past, past, strict=True)))
        return outputs["logits"][0, -1], [outputs[name] for name in self._present]

    def _empty(self, name: str, head_size: int | None) -> np.ndarray:
        port = self._inputs[name]
        match port.shape:
            case (_, int(heads), str() | None, width):
                if size := width if isinstance(width, int) else head_size:
                    return np.empty((1, heads, 0, size), port.dtype)
                self._refuse(f"{quoted(name)} is {port}; give its last axis as head_size=")
        self._refuse(f"{quoted(name)} is {port}, not [batch, heads, any length, head size]")

    def _refuse(self, cause: str) -> NoReturn:
        raise UnsupportedError(
            f"cannot generate with the model {quoted(self._model.name)}: {cause}"
        )
