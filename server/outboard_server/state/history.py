"""Numbers a workspace's changes, so that a client can be told if a crash undid one that it saw."""

import copy
import secrets
from dataclasses import dataclass, field

from outboard_protocol.errors import RolledBackError

_REMEMBERED_EPOCHS = 1000


def _random_name() -> str:
    return secrets.token_hex(6)


@dataclass
class History:
    """A workspace's revision, and the revisions that survived each restart of the server.

    After a crash, revision numbers are used again. So each server process counts in an epoch of its
    own, which begins with its first change of the workspace.
    """

    identity: str = field(default_factory=_random_name)  # It is new if a name is used again.
    epoch: str = field(default_factory=_random_name)
    revision: int = 0
    ended_epochs: dict[str, int] = field(default_factory=dict)  # each one's last saved revision
    # Our epoch is named beforehand, so that a copy which is advanced for a snapshot gets the same.
    _own_epoch: str = field(default_factory=_random_name, init=False, compare=False)

    @property
    def revision_id(self) -> str:
        """The text that a client presents later, to say that it has seen this revision."""
        return f"{self.identity}.{self.epoch}.{self.revision}"

    def advance(self) -> None:
        if self.epoch != self._own_epoch:
            ended = [*self.ended_epochs.items(), (self.epoch, self.revision)]
            self.ended_epochs = dict(ended[-_REMEMBERED_EPOCHS:])
            self.epoch = self._own_epoch
        self.revision += 1

    def copy(self) -> "History":
        return copy.copy(self)

    def require_includes(self, revision_id: str) -> None:
        """Raise if that revision of this workspace has been lost."""
        identity, epoch, number, *_ = [*revision_id.split("."), "", ""]
        if identity != self.identity or not (number.isascii() and number.isdigit()):
            return
        survived = self.revision if epoch == self.epoch else self.ended_epochs.get(epoch, -1)
        if int(number[:20]) > survived:
            raise RolledBackError(
                "the server crashed or was restored, and the workspace is back at a snapshot: "
                "changes that this client saw succeed are lost. This call did nothing; the next "
                "will go on from the snapshot"
            )
