"""Child processes, for peers' servers and for work that must not share this interpreter."""

import contextlib
import multiprocessing
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Self

_SECONDS_TO_END = 2


class Child:
    """Runs a generator function in a fresh interpreter, up to its first `yield`.

    It stays there, with whatever threads it has started, until it is resumed, closed or orphaned.
    """

    def __init__(self, work: Callable[..., Iterator[Any]], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(theirs, work, arguments), daemon=True)
        self._process.start()
        theirs.close()
        self.resume()

    def resume(self) -> None:
        self._pipe.send(True)

    def receive(self) -> Any:
        """Wait for what it yields next."""
        try:
            value, failure = self._pipe.recv()
        except (ConnectionError, EOFError):
            self._process.join()
            raise ChildProcessError(f"the child ended with {self._process.exitcode}") from None
        if failure:
            raise ChildProcessError(failure)
        return value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join(_SECONDS_TO_END)
        self._process.kill()
        self._process.join()


def _run(pipe: Connection, work: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]) -> None:
    with contextlib.suppress(ConnectionError, EOFError):  # the parent has closed its end
        values = work(*arguments)
        answer: tuple[Any, str | None]
        while pipe.recv():
            try:
                answer = next(values), None
            except Exception:
                answer = None, traceback.format_exc()
            pipe.send(answer)
