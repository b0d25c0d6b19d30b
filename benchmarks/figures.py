"""Figures, the rows that compare them, and turning a failure into a figure that says so."""

import contextlib
import operator
import signal
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np


@dataclass
class Figure:
    """What one side measured."""

    value: float | None = None
    first_call: float | None = None  # in seconds, with tracing, compiling and tuning
    notes: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    def compare(self, results: Sequence[Any], expected: Sequence[Any], tolerance: float) -> None:
        """Note the largest difference between two arrays, over the expected one's largest entry."""
        differences = []
        for ours, theirs in zip(results, expected, strict=True):
            if np.shape(ours) != np.shape(theirs):
                raise ValueError(f"a result has shape {np.shape(ours)}, not {np.shape(theirs)}")
            differences.append(np.abs(ours - theirs).max() / np.abs(theirs).max())
        difference = float(np.max(differences))
        if np.isfinite(difference):
            self.notes["difference"] = difference
        if not difference <= tolerance:
            self.error = f"results differ by {difference:.1e}, over {tolerance:.0e}"
            if all(np.ndim(result) == 0 for result in results):
                self.error += f": {np.array(results)}, not {np.array(expected)}"


class Target(NamedTuple):
    relation: Literal["at most", "at least", "under"]
    bound: float

    def is_met_by(self, value: float) -> bool:
        holds = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}
        return holds[self.relation](value, self.bound)


@dataclass
class Row:
    """The target is for our figure over the peer's or, with no peer, for our figure itself."""

    name: str
    ours: Figure
    peer: str | None = None
    theirs: Figure = field(default_factory=Figure)
    target: Target | None = None
    unit: Literal["s", "B", "B/s", "steps/s"] = "s"
    precision: str | None = None

    @property
    def ratio(self) -> float | None:
        if self.ours.value is None or not self.theirs.value:
            return None
        return self.ours.value / self.theirs.value

    @property
    def verdict(self) -> Literal["met", "missed", "failed"] | None:
        if self.ours.error or self.theirs.error:
            return "failed"
        judged = self.ratio if self.peer else self.ours.value
        if self.target is None or judged is None:
            return None
        return "met" if self.target.is_met_by(judged) else "missed"


class TimeLimitError(Exception):
    """Unlike TimeoutError this is no OSError, which the client would take for the network's."""


@contextlib.contextmanager
def attempt(seconds: float) -> Iterator[Figure]:
    """A figure to fill in. If that raises or takes too long, it gets the traceback instead."""
    figure = Figure()
    try:
        with _time_limit(seconds):
            yield figure
    except Exception:
        figure.error = traceback.format_exc()


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """An enclosing limit stands still meanwhile."""

    def expire(*_: object) -> None:
        raise TimeLimitError(f"gave up after {seconds:g} s")

    handler = signal.signal(signal.SIGALRM, expire)
    outer = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)  # again, if cleaning up hangs
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *outer)
        signal.signal(signal.SIGALRM, handler)
