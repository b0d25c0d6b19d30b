"""When a workspace is due to be saved in the background."""

import math
from collections import deque

TICK_SECONDS = 1.0
DELAY_SECONDS = 15.0  # This leaves as long again for writing, within the promised 30 seconds.
_SHARE_OF_TIME = 0.05


class Schedule:
    def __init__(self, revision: int) -> None:
        self._saved_revision = revision
        self._changed_at = math.inf
        self._rested_at = -math.inf
        self._durations = deque([0.0], maxlen=2)

    def is_due(self, revision: int, now: float) -> bool:
        if revision == self._saved_revision:
            return False
        self._changed_at = min(self._changed_at, now)
        return now >= max(self._changed_at + DELAY_SECONDS, self._rested_at)

    def note_save(self, revision: int, started: float, ended: float) -> None:
        self._saved_revision, self._changed_at = revision, math.inf
        # One long write, as of a model that has just come, says little about the next.
        self._durations.append(ended - started)
        self._rested_at = ended + min(self._durations) * (1 / _SHARE_OF_TIME - 1)

    def note_loss(self) -> None:
        """Note that the snapshot has vanished from disk, so that another save falls due."""
        self._saved_revision = -1

    def note_failure(self, now: float) -> None:
        self._changed_at = now
