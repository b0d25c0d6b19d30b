"""Progress bars for large transfers, on a terminal only."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from outboard_protocol.errors import escaped

if TYPE_CHECKING:
    from rich.progress import Progress

_LARGE_BYTES = 64 << 20

_lock = threading.Lock()


@contextlib.contextmanager
def progress_bar(label: str, nbytes: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar by a number of bytes."""
    if nbytes < _LARGE_BYTES or not (sys.stderr and sys.stderr.isatty()):
        yield lambda done: None
        return
    with _lock:  # The transfers of all threads share one display.
        display = _display()
        task = display.add_task(escaped(label), total=nbytes)
        display.start()
    try:
        yield functools.partial(display.advance, task)
    finally:
        with _lock:
            display.remove_task(task)
            if not display.tasks:
                display.stop()


def with_progress(label: str, nbytes: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    with progress_bar(label, nbytes) as advance:
        for chunk in chunks:
            yield chunk
            advance(len(chunk))


@functools.cache
def _display() -> "Progress":
    from rich import console, progress  # It is slow to import, and seldom needed.

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
