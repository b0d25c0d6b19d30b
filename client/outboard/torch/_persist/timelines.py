"""What the descriptions of persistent objects must say after each step of a job.

A job does the Python part of its steps, such as a scheduler's, before it starts. Each step then
writes its own descriptions, so every checkpoint and snapshot has the rates of its own step.
"""

import json
import secrets
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from outboard.torch._persist import commits, trees
from outboard.torch._persist.kept import Kept
from outboard_protocol.errors import UnsupportedError, quoted


class Timeline(NamedTuple):
    """After a step, the blob holds `concatenate([fixed, by_step[step]])[order]`."""

    blob: str
    fixed: np.ndarray
    by_step: np.ndarray
    order: np.ndarray


class Timelines:
    """Make this before the first step, and call `note_step` after each."""

    def __init__(self) -> None:
        commits.flush()
        self._all = [_Changes(kept) for kept in commits.by_prefix.values()]

    def note_step(self) -> None:
        self._all = [changes for changes in self._all if changes.note_step()]

    def finish(self) -> list[Timeline]:
        """Return those that change, and free what has been noted."""
        return [changes.timeline() for changes in self._all if changes.columns]

    def leave_to_job(self) -> None:
        """Keep commits from writing the objects' present state over what the job has written."""
        for changes in self._all:
            if changes.columns:
                changes.kept.leave_description()


class _Changes:
    def __init__(self, kept: Kept) -> None:
        self.kept = kept
        self.columns: dict[trees.Path, list[Any]] = {}  # each changing scalar, by step
        self._steps = 0
        self._first = dict(trees.scalars(kept.state()))
        self._scheduled = dict(trees.scalars(kept.scheduled())).keys()
        self._look = kept.state

    def note_step(self) -> bool:
        """Return whether later steps may change the object."""
        self.kept.note(Counter())
        now, first, columns = dict(trees.scalars(self._look())), self._first, self.columns
        if now.keys() != first.keys():
            raise UnsupportedError(
                f"a job cannot keep {quoted(self.kept.prefix)} up to date, since a step adds or "
                "removes entries of its state; if only the first step does, make that call before"
            )
        for path, x in now.items():
            if path in columns:
                columns[path].append(x)
            elif x is not first[path] and x != first[path]:
                columns[path] = [first[path]] * self._steps + [x]
        self._steps += 1
        # What the step's own code changes, it changes from the start. A whole state may be slow.
        if self._steps == 1 and columns.keys() <= self._scheduled:
            self._look, self._first = self.kept.scheduled, {x: first[x] for x in self._scheduled}
        return bool(columns or self._scheduled)

    def timeline(self) -> Timeline:
        """Give each changing scalar a field in the JSON, as wide as its longest value."""
        mark = secrets.token_hex()
        state = trees.replaced(self.kept.state(), dict.fromkeys(self.columns, mark))
        paths = [path for path, x in trees.scalars(state) if x is mark]
        between = trees.encode(state, self.kept.prefix)[0].rstrip().split(f'"{mark}"'.encode())
        text, places, fields = between[0], list[int](), []
        for path, after in zip(paths, between[1:], strict=True):
            values = np.array(list(map(json.dumps, self.columns[path])), np.bytes_)
            self.columns[path].clear()
            fields.append(values.view(np.uint8).reshape(self._steps, width := values.itemsize))
            places += range(len(text), len(text) + width)
            text += b" " * width + after
        fixed = np.frombuffer(trees.padded(text), np.uint8)
        # Equal columns are kept once, since a rate is often in several places.
        distinct: dict[bytes, int] = {}
        columns = np.maximum(np.hstack(fields), ord(" ")).T  # NumPy has padded with zeros.
        order = np.arange(len(fixed))
        order[places] = [
            len(fixed) + distinct.setdefault(x.tobytes(), len(distinct)) for x in columns
        ]
        by_step = np.stack([np.frombuffer(x, np.uint8) for x in distinct], axis=1)
        return Timeline(self.kept.description, fixed, by_step, order)
