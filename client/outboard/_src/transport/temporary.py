"""Private workspaces that last only as long as some object. The server deletes those left over."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable

from outboard._src.transport.remote import RemoteWorkspace
from outboard_protocol.errors import Error


class TemporaryWorkspaces:
    """Deletes the workspaces of dropped owners, but only at the next `sweep`.

    The garbage collector may run inside gRPC with its locks held, where a call would wait for ever.
    """

    def __init__(self) -> None:
        self._dropped: deque[RemoteWorkspace] = deque()

    def tie(self, workspace: RemoteWorkspace, owner: object) -> Callable[[], None]:
        """Have the workspace end with `owner`, and return a function that deletes it at once."""
        drop = weakref.finalize(owner, self._dropped.append, workspace)

        def delete() -> None:
            drop()
            self.sweep()

        return delete

    def sweep(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                if (workspace := self._dropped.popleft()).is_private_to_this_client:
                    with contextlib.suppress(Error):  # The server may have gone first.
                        workspace.delete()
