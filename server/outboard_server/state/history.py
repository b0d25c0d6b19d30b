"""Numbers a workspace's changes, so that a client can be told if a crash undid one that it saw."""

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
    is_era_ours: bool = field(default=False, init=False)

    @property
    def mark(self) -> str:
        """What a client presents later, to say that it has seen this state."""
        return f"{self.identity}.{self.era}.{self.revision}"

    def advance(self) -> None:
        if not self.is_era_ours:
            ended = [*self.ended_eras.items(), (self.era, self.revision)]
            self.ended_eras = dict(ended[-_REMEMBERED_ERAS:])
            self.era, self.is_era_ours = _random_name(), True
        self.revision += 1

    def copy(self) -> "History":
        return History(self.identity, self.era, self.revision, self.ended_eras)

    def require_includes(self, mark: str) -> None:
        identity, era, number, *_ = [*mark.split("."), "", ""]
        if identity != self.identity or not (number.isascii() and number.isdigit()):
            return
        survived = self.revision if era == self.era else self.ended_eras.get(era, -1)
        if int(number[:20]) > survived:
            raise RolledBackError(
                "the server crashed, and the workspace is back at its last snapshot: changes that "
                "this client saw succeed are lost. This call did nothing; the next will go on "
                "from the snapshot"
            )
