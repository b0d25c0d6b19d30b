"""Sends the record to the server, in one round trip unless something in it fails."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from outboard._src.transport import outcomes
from outboard.torch._lazy import box, failures, leaving, record, running
from outboard.torch._lazy.values import Value
from outboard_protocol.errors import (
    BlobNotFoundError,
    CancelledError,
    DeadlineError,
    Error,
    LimitError,
    OutOfMemoryError,
    PermissionDeniedError,
    StaleGraphError,
    UnsupportedError,
    WorkspaceNotFoundError,
)

_MAX_ATTEMPTS = 4  # Each compiles a graph. If the last one fails, all that is left is undone.
_LIGHT_DEPTH = 4  # Making, filling and converting a tensor take no longer a chain than this.
_SHORTAGES = OutOfMemoryError, LimitError
_OUT_OF_REACH = BlobNotFoundError, PermissionDeniedError, StaleGraphError, WorkspaceNotFoundError


@functools.cache
def _owner() -> int:
    """Return the process that has sent first. A forked child inherits the answer."""
    return os.getpid()


def fetch(value: Value) -> np.ndarray:
    """Return a value's contents, which the caller must not change."""
    return fetch_all([value])[0]


def fetch_all(values: Sequence[Value]) -> list[np.ndarray]:
    if record.current() is not record.main:
        return send(values)
    _report()
    arrays: dict[Value, Any] = {}
    for value in values:
        if isinstance(value.place, Error):
            raise record.lost(value.place)
        arrays[value] = value.place if isinstance(value.place, np.ndarray) else value.copy
    if missing := [value for value, array in arrays.items() if array is None]:
        arrays.update(zip(missing, send(missing), strict=True))
    return [arrays[value] for value in values]


def send(wanted: Sequence[Value] = ()) -> list[np.ndarray]:
    """Run all that has been recorded, and return the contents of the wanted values."""
    with record.lock:
        if (pending := record.current()) is not record.main:  # Such a record is never sent.
            return list(map(pending.contents, wanted))
        _report()
        before = record.main.round
        try:
            arrays = _send(wanted)
        except leaving.OUTAGES as error:
            is_intact = record.main.round == before
            if not (leaving.recover(error, wanted) and is_intact):
                raise
            arrays = _send(wanted)
        _report()
        return arrays


def send_quietly() -> None:
    """Run all that has been recorded, and leave any error for the program's next read."""
    with record.lock:
        try:
            send()
        except Error as error:
            record.main.error = error.with_traceback(None)


def _report() -> None:
    if record.main.error:
        try:
            raise record.main.error
        finally:
            record.main.error = None


def _send(wanted: Sequence[Value]) -> list[np.ndarray]:
    """Run the record. If some of it fails, undo that and run the rest, which may fail as well."""
    pending = record.main
    for attempts_left in reversed(range(_MAX_ATTEMPTS)):
        for callback in box.before_send:
            callback()
        if not (pending.instructions or wanted):
            break
        _require_own_process()
        try:
            try:
                return running.run(wanted)
            except _SHORTAGES:
                if not (attempts_left and pending.instructions):
                    raise
            _run_up_to_shortage(wanted)
        except Error as error:
            is_unrelated = isinstance(error, CancelledError) or leaving.is_outage(error)
            if is_unrelated or outcomes.took_effect(error) is not False:
                raise
            culprits = _culprits(error)
            everything = range(len(pending.instructions))
            failures.undo(culprits if attempts_left else everything, error, is_news=True)
        if pending.error:
            wanted = ()
    return []


def _culprits(error: Error) -> set[int]:
    instructions = record.main.instructions
    if (culprit := failures.blame(error, instructions)) is not None:
        return {culprit}
    if isinstance(error, _OUT_OF_REACH):
        values = ([x for x in each.operands if type(x) is Value] for each in instructions)
        if readers := {k for k, some in enumerate(values) if any(x.is_foreign for x in some)}:
            return readers
    # A search would take a timeout for each try. So this spares only work that is likely light.
    deep = isinstance(error, DeadlineError) and failures.deeper_than(_LIGHT_DEPTH, instructions)
    return deep or set(range(len(instructions)))


def _run_up_to_shortage(wanted: Sequence[Value]) -> None:
    """Run the record in ever smaller pieces, so as to undo only the operator that is too much.

    That may fit after all, as when only the whole was past a limit. The rest stays on the record.
    """
    sizes = [len(span) for span in record.main.units()]
    while len(sizes) > 1:
        first, second = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
        try:
            running.run_first(sum(first), wanted)
            sizes = second
        except _SHORTAGES:
            sizes = first
    try:
        running.run_first(sizes[0], wanted)
    except _SHORTAGES as error:
        if failures.blame(error, instructions := record.main.instructions) is None:
            failures.accuse(error, instructions[0])
        failures.undo({0}, error, is_news=True)


def _require_own_process() -> None:
    """Refuse a forked child, whose writes would change its parent's tensors."""
    if _owner() != os.getpid():
        raise UnsupportedError(
            "this process was forked from one that had used the device 'outboard', and cannot use "
            "it too; use multiprocessing's 'spawn' or 'forkserver' method"
        )
