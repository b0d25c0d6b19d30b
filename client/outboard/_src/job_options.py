"""The options of `start`: how they are told from the function's own arguments, and checked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from outboard._src.ops.arguments import integer
from outboard._src.saved import Handle
from outboard._src.tensor import Tensor
from outboard._src.trace_cache.cache import Traced
from outboard._src.trace_cache.calls import signature_of
from outboard._src.tracing import trees
from outboard_protocol import limits
from outboard_protocol.errors import InvalidArgumentError
from outboard_protocol.v1.jobs_pb2 import Goal

_KEYWORDS = ("name", "evaluate", "evaluate_every", "keep_best", "patience")
_NEEDS = {"evaluate_every": "evaluate", "keep_best": "evaluate", "patience": "keep_best"}


class JobOptions(NamedTuple):
    steps: int
    every: int
    name: str
    evaluate: functools.partial[Any] | None
    evaluate_every: int
    keep_best: tuple[Any, str] | None  # a key of the evaluation or `...`, and "min" or "max"
    patience: int

    @classmethod
    def take(
        cls,
        body: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        steps: int,
        every: int,
    ) -> JobOptions:
        """Remove the job's options from `kwargs`, which leaves the function's own arguments."""
        given = {key: kwargs.pop(key) for key in _for_the_job(body, args, kwargs)}
        given = {key: value for key, value in given.items() if value is not None}
        if given.get("keep_best") is False:
            del given["keep_best"]
        for option, needed in _NEEDS.items():
            if option in given and needed not in given:
                raise InvalidArgumentError(f"start: {option}= needs {needed}= too")
        if "evaluate" in given and not callable(given["evaluate"]):
            kind = type(given["evaluate"]).__name__
            raise InvalidArgumentError(f"evaluate must be a function, not {kind}")
        return cls(
            steps=_count(steps, "steps"),
            every=_count(every, "every"),
            name=limits.check_name(given["name"], "job") if "name" in given else "",
            # A partial of a partial is a single one, so its `func` is the user's function.
            evaluate=functools.partial(given["evaluate"]) if "evaluate" in given else None,
            evaluate_every=_count(given.get("evaluate_every", every), "evaluate_every"),
            keep_best=_criterion(given["keep_best"]) if "keep_best" in given else None,
            patience=_count(given["patience"], "patience") if "patience" in given else 0,
        )

    def goal(self, evaluation: Traced) -> Goal | None:
        """Find the output of the evaluation that `keep_best` means."""
        if not self.keep_best:
            return None
        (key, direction), structure = self.keep_best, evaluation.structure
        leaves = zip(trees.paths(structure, ""), evaluation.leaves, strict=True)
        paths = [path for path, leaf in leaves if leaf is Tensor]
        if key in (fields := getattr(structure and structure.kind, "_fields", ())):
            key = fields.index(key)
        chosen = [k for k, path in enumerate(paths) if key is ... or path.startswith(f"[{key!r}]")]
        if len(chosen) != 1:
            found = ", ".join(f"result{path}" for path in paths[:8]) or "no tensor"
            advice = f"pass keep_best=(key, {direction!r})" if key is ... else f"the key is {key!r}"
            raise InvalidArgumentError(
                f"keep_best needs to name one number, and evaluate gives {found}; {advice}"
            )
        return Goal(output=chosen[0], is_highest_best=direction == "max", patience=self.patience)


def _for_the_job(
    body: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[str]:
    """Return the keywords that are the job's options. Raise if one may be the function's too."""
    keywords = [key for key in _KEYWORDS if key in kwargs]
    if isinstance(body, Handle):
        return [key for key in keywords if key not in body.parameters[len(args) :]]
    signature = signature_of(body)
    for key in keywords.copy():
        try:
            signature.bind_partial(*args, **{key: None})
        except TypeError:  # The function has no such parameter, or has been given it by position.
            continue
        if (own := signature.parameters.get(key)) is None or own.default is not own.empty:
            raise InvalidArgumentError(
                f"start: {key}= may be the job's option or an argument of "
                f"{getattr(body, '__name__', 'the function')}{signature}. Pass that argument by "
                "position, or start a function whose parameters have other names"
            )
        keywords.remove(key)  # The function cannot do without it.
    return keywords


def _criterion(keep_best: Any) -> tuple[Any, str]:
    match keep_best:
        case True:
            return ..., "min"
        case str("min" | "max"):
            return ..., keep_best
        case (key, str("min" | "max" as direction)):
            return key, direction
    raise InvalidArgumentError(
        f'keep_best must be True, "min", "max", (key, "min") or (key, "max"), not {keep_best!r:.80}'
    )


def _count(value: Any, name: str) -> int:
    count = integer(value, name)
    if not 0 < count < 2**63:
        raise InvalidArgumentError(f"{name} must be at least 1 and below 2**63, not {count}")
    return count
