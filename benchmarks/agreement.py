"""Each side's first results are checked against the reference's, before that side is timed."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.figures import Figure
from benchmarks.precisions import Precision
from benchmarks.timing import timed

# Enough for updates to show in the loss, and for both kinds of CUDA graph to be replayed.
_STEPS = 5


class Agreement:
    def __init__(self, batches: Sequence[Sequence[Any]], precision: Precision) -> None:
        self._batches = list(itertools.islice(itertools.cycle(batches), _STEPS))
        self._tolerance = precision.tolerance
        self._expected: list[Any] = []

    def set_reference(self, step: Callable[..., Any], figure: Figure) -> None:
        self._expected = self._first_results(step, figure)

    def check(self, step: Callable[..., Any], figure: Figure) -> None:
        results = self._first_results(step, figure)
        if self._expected:
            figure.compare(results, self._expected, self._tolerance)
        else:
            figure.error = "the reference failed, so these results are unchecked"

    def _first_results(self, step: Callable[..., Any], figure: Figure) -> list[Any]:
        first, *others = self._batches
        figure.first_call, result = timed(lambda: step(*first))
        results = [result, *(step(*batch) for batch in others)]
        return [x for result in results for x in (result if type(result) is tuple else (result,))]
