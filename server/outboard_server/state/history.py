"""Numbers a workspace's changes, so that a client can be told if a crash undid one that it saw."""

import copy
import secrets
from dataclasses import dataclass, field

from outboard.errors import RolledBackError

_REMEMBERED_ERAS = 1000


def _random_name() -> str:
    return secrets.token_hex(6)


@dataclass
class History:
    """An era lasts from a server's first change of the workspace until that server ends."""

    identity: str = field(default_factory=_random_name)  # differs if the name is used anew
    era: str = field(default_factory=_random_name)
    revision: int = 0
    ended_eras: dict[str, int] = field(default_factory=dict)  # the last revision that survived
    # It is chosen beforehand, so that a copy which is advanced on disk agrees with its original.
    _own_era: str = field(default_factory=_random_name, init=False, compare=False)

    @property
    def mark(self) -> str:
        """What a client presents later, to say that it has seen this state."""
        return f"{self.identity}.{self.era}.{self.revision}"

    def advance(self) -> None:
        if self.era != self._own_era:
            ended = [*self.ended_eras.items(), (self.era, self.revision)]
            self.ended_eras = dict(ended[-_REMEMBERED_ERAS:])
            self.era = self._own_era
        self.revision += 1

    def copy(self) -> "History":
        return copy.copy(self)

    def require_includes(self, mark: str) -> None:
        identity, era, number, *_ = [*mark.split("."), "", ""]
        if identity != self.identity or not (number.isascii() and number.isdigit()):
            return
        survived = self.revision if era == self.era else self.ended_eras.get(era, -1)
        if int(number[:20]) > survived:
            raise RolledBackError(
                "the server crashed or was restored, and the workspace is back at a snapshot: "
                "changes that this client saw succeed are lost. This call did nothing; the next "
                "will go on from the snapshot"
            )
