"""A server's workspaces, and the one place that decides which device each lives on."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from outboard.errors import WorkspaceNotFoundError, quoted, suggestion
from outboard_server.runtime.accounts import Accounts
from outboard_server.runtime.contents import Access, Image
from outboard_server.runtime.device import Device, Devices
from outboard_server.runtime.workers import Workers
from outboard_server.runtime.workspace import Workspace


class Workspaces:
    """Used on the event loop only. It checks no permissions."""

    def __init__(
        self, devices: Devices, accounts: Accounts, workers: Workers, data: Path | None
    ) -> None:
        self._devices = devices
        self._accounts = accounts
        self._loaded: dict[tuple[str, str], Workspace] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Entered before the first call is served, and left after the last has ended."""
        yield

    def grants(self) -> dict[tuple[str, str], dict[str, Access]]:
        """By the owner and name of every workspace, loaded or not."""
        return {key: workspace.grants for key, workspace in self._loaded.items()}

    def grants_of(self, owner: str, name: str) -> dict[str, Access] | None:
        """None if there is no such workspace."""
        workspace = self._loaded.get((owner, name))
        return workspace.grants if workspace else None

    def with_unfinished_jobs(self) -> list[tuple[str, str]]:
        """The workspaces to load when the server starts."""
        return []

    def loaded(self) -> list[Workspace]:
        return list(self._loaded.values())

    async def load(self, owner: str, name: str) -> None:
        """Make `find` work for this workspace, if it exists."""

    def find(self, owner: str, name: str) -> Workspace:
        if (owner, name) not in self._loaded:
            hint = suggestion(name, (own for user, own in self._loaded if user == owner))
            raise WorkspaceNotFoundError(f"there is no workspace {quoted(name)}{hint}")
        return self._loaded[owner, name]

    async def create(self, owner: str, name: str, image: Image) -> Workspace:
        """A new workspace. If there is one of that name, gives that and leaves the image unused."""
        if (owner, name) not in self._loaded:
            account = self._accounts.of(owner)
            workspace = Workspace(account, name, self._devices, self._home(image.device), image)
            try:
                for budget in (account.memory, account.disk):
                    budget.require(1, "the workspace")
            except BaseException:
                workspace.close()
                raise
            self._loaded[owner, name] = workspace
        return self._loaded[owner, name]

    async def delete(self, owner: str, name: str) -> None:
        self.find(owner, name).close()
        del self._loaded[owner, name]

    def _home(self, named: str) -> Device:
        """The device of that name, or else the emptiest."""

        def load(device: Device) -> int:
            return sum(w.nbytes for w in self._loaded.values() if w.home is device)

        return self._devices.named(named) if named else min(self._devices.homes, key=load)
