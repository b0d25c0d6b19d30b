"""What one queue's runs have shown about each size of batch, and the choice of the next size."""

import math
import statistics
import time
from collections import deque

_PADDING = 1 / 8  # With more than this share of padding, a smaller batch is the better one.
# A batch should compute for no longer than this, or than so many calls do one after the other.
_BATCH_SECONDS, _BATCH_CALLS = 0.5, 10
# A run is overdue once it has computed for this long, and for so many times as long as expected.
_OVERDUE_SECONDS, _OVERDUE_FACTOR = 0.25, 4
_SAMPLES = 5  # The median of so many runs is not moved by one unusual call.
# A size that has failed is avoided for this long, which doubles with each failure in a row.
_FIRST_PAUSE, _LONGEST_PAUSE = 60.0, 3600.0


class Sizes:
    """Times are those on the device, so neither compiling nor other users' work counts."""

    def __init__(self) -> None:
        self.compiled = {1}
        self._samples: dict[int, deque[float]] = {}
        self._seconds: dict[int, float] = {}  # the median of each size's samples
        self._pauses: dict[int, float] = {}
        self._avoided_until: dict[int, float] = {}

    def choose(self, waiting: int, largest: int, may_compile: bool) -> int:
        """Return the size of a batch for so many calls, which includes its padding."""
        if 1 not in self._seconds:  # Calls go alone until one has succeeded.
            return 1
        now, size = time.monotonic(), min(_power_of_two(waiting / (1 - _PADDING)), largest)
        failed = [each for each, until in self._avoided_until.items() if now < until]
        avoided = min(failed, default=math.inf)
        allowed = max(_BATCH_SECONDS, _BATCH_CALLS * self._seconds[1])
        while size > 1 and (
            size >= avoided
            or self._extrapolated(size) > allowed
            or not (may_compile or size in self.compiled)
        ):
            size = next_smaller(size)
        return size

    def overdue_after(self, size: int) -> float:
        """Return the seconds after which a run may well have a call that never ends."""
        expected = self._seconds.get(size) or self._extrapolated(size)
        return max(_OVERDUE_SECONDS, _OVERDUE_FACTOR * expected)

    def note_time(self, size: int, seconds: float) -> None:
        (samples := self._samples.setdefault(size, deque(maxlen=_SAMPLES))).append(seconds)
        self._seconds[size] = statistics.median_low(samples)

    def note_success(self, size: int, seconds: float) -> None:
        self.note_time(size, seconds)
        self.compiled.add(size)
        self._pauses.pop(size, None)

    def avoid(self, size: int) -> None:
        """Use only smaller sizes for a while. No cause lasts for good, since blobs change."""
        pause = self._pauses.get(size, _FIRST_PAUSE)
        self._avoided_until[size] = time.monotonic() + pause
        self._pauses[size] = min(2 * pause, _LONGEST_PAUSE)

    def _extrapolated(self, size: int) -> float:
        """Return how long a size would take at the best pace of a smaller one, if any has run.

        Its own runs are left out, since a size that was slow by chance would never run again.
        """
        paces = (seconds / each for each, seconds in self._seconds.items() if each < size)
        return size * min(paces, default=0)


def next_smaller(size: int) -> int:
    return _power_of_two(size - 1)


def _power_of_two(at_most: float) -> int:
    return 1 << int(math.log2(max(1, at_most)))
