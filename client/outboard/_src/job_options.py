"""The options of `start`: how they are told from the function's own arguments, and checked."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from outboard._src.ops.arguments import integer
from outboard._src.saved import Handle
from outboard._src.tensor import Tensor
from outboard._src.trace_cache.cache import Traced
from outboard._src.trace_cache.calls import signature_of
from outboard._src.tracing import trees
from outboard_protocol import limits
from outboard_protocol.errors import InvalidArgumentError, quoted
from outboard_protocol.v1.jobs_pb2 import Goal

# Each comes after the one that it needs.
_KEYWORDS = ("evaluate", "name", "evaluate_every", "keep_best", "patience")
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
        key, direction = self.keep_best
        leaves = zip(_routes(evaluation.structure), evaluation.leaves, strict=True)
        routes = [route for route, leaf in leaves if leaf is Tensor]
        chosen = [k for k, route in enumerate(routes) if key is ... or (route and key in route[0])]
        if not chosen:  # The key may be a path, with or without the "eval/" of a curve's name.
            path = "/".join(map(str, key)) if isinstance(key, tuple) else key
            wanted = path, f"eval/{path}"
            chosen = [k for k, x in enumerate(routes) if any(n in wanted for n in _names_of(x))]
        if len(chosen) != 1:
            found = ", ".join(quoted(next(_names_of(route))) for route in routes[:8]) or "no tensor"
            advice = f"pass keep_best=(key, {direction!r})" if key is ... else f"the key is {key!r}"
            raise InvalidArgumentError(
                f"keep_best needs to name one number, and evaluate gives {found}; {advice}"
            )
        return Goal(output=chosen[0], is_highest_best=direction == "max", patience=self.patience)


def _for_the_job(
    body: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[str]:
    """Return the keywords that are the job's options. Raise if one may be the function's too.

    A keyword that the function can take is the function's, unless the call has an `evaluate`
    function. That can be nobody's argument, and so shows that the caller means options.
    """
    keywords = [key for key in _KEYWORDS if key in kwargs]
    if isinstance(body, Handle):
        return [key for key in keywords if key not in body.parameters[len(args) :]]
    signature, options = signature_of(body), list[str]()
    evaluates = callable(kwargs.get("evaluate"))
    for key in keywords:
        own = signature.parameters.get(key)
        if not _accepts(signature, args, key) or (evaluates and (key == "evaluate" or not own)):
            options.append(key)
        elif own and own.default is not own.empty and _NEEDS.get(key, "evaluate") in options:
            raise InvalidArgumentError(
                f"start: {key}= may be the job's option or an argument of "
                f"{getattr(body, '__name__', 'the function')}{signature}. Pass that argument by "
                "position, or start a function whose parameters have other names"
            )
    return options


def _accepts(signature: inspect.Signature, args: Sequence[Any], keyword: str) -> bool:
    try:
        signature.bind_partial(*args, **{keyword: None})
    except TypeError:  # The function has no such parameter, or has been given it by position.
        return False
    return True


def _routes(structure: trees.Structure) -> Iterator[tuple[tuple[Any, ...], ...]]:
    """Yield the way to each leaf: for each level, the keys that mean the branch to take."""
    if structure is None:
        yield ()
        return
    fields = getattr(structure.kind, "_fields", ())
    for position, child in enumerate(structure.children):
        keys = (structure.keys[position],) if structure.keys else (position, *fields[position:][:1])
        yield from ((keys, *rest) for rest in _routes(child))


def _names_of(route: tuple[tuple[Any, ...], ...]) -> Iterator[str]:
    """Yield the names of a leaf's curve, first the one that plots show."""
    return ("/".join(map(str, ["eval", *keys])) for keys in itertools.product(*route))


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
