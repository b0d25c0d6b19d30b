"""Lets a layer that puts off its writes, as the PyTorch device does, keep in step with calls."""

from typing import Any, Protocol


class Watcher(Protocol):
    def before_call(self, remote: Any) -> None:
        """A call or a step is about to be made on a `RemoteWorkspace`."""

    def after_restore(self, remote: Any) -> None:
        """The workspace has become what a checkpoint holds."""

    def before_close(self, connection: Any) -> None:
        """A `Connection` is about to close."""


watchers: list[Watcher] = []
