"""Frees what the server keeps for a client, once that client has left or stayed away."""

import asyncio
import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import AsyncIterator

from outboard_protocol.errors import Error, InvalidArgumentError, WorkspaceNotFoundError, quoted
from outboard_server.execution.quotas.accounts import MAX_OPEN_CALLS
from outboard_server.execution.scheduling.callers import Caller
from outboard_server.service.effects import effects_of
from outboard_server.state.receipts import sequence_name
from outboard_server.state.runtime import Runtime

logger = logging.getLogger("outboard")

# A client gets this long if it may be asleep, with work in its private workspaces.
LONG_ABSENCE_SECONDS = 24 * 3600.0

_MAX_ABSENT = MAX_OPEN_CALLS  # for each user
_SURVEY_SECONDS = 600.0


def check_client_id(client: str) -> str:
    if not re.fullmatch(r"[0-9A-Za-z]{1,64}", client):
        raise InvalidArgumentError(
            f"a client's id is 1 to 64 letters and digits, not {quoted(client)}"
        )
    return client


class Departures:
    """Knows which clients are attending and which are absent. Only the event loop uses it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._streams: dict[tuple[str, str], object] = {}  # the latest of each attending client
        self._absent: defaultdict[str, dict[str, asyncio.TimerHandle]] = defaultdict(dict)
        self._tasks: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._tasks.add(asyncio.create_task(self._survey()))
        try:
            yield
        finally:
            for absent in self._absent.values():
                for timer in absent.values():
                    timer.cancel()
            for task in self._tasks:
                task.cancel()

    def arrive(self, user: str, client: str, stream: object) -> None:
        self._stop_waiting(user, client)
        self._streams[user, client] = stream

    def lose(self, user: str, client: str, stream: object, seconds: float) -> None:
        """Give a client `seconds` to return, unless a later stream has replaced the broken one."""
        if self._streams.get((user, client)) is stream:
            del self._streams[user, client]
            self._wait_for(user, client, seconds)

    async def leave(self, user: str, client: str) -> None:
        self._stop_waiting(user, client)
        self._streams.pop((user, client), None)
        await asyncio.shield(self._start_freeing(user, client, has_left=True))

    def _wait_for(self, user: str, client: str, seconds: float) -> None:
        absent = self._absent[user]
        if len(absent) >= _MAX_ABSENT:
            self._give_up(user, min(absent, key=lambda client: absent[client].when()))
        absent[client] = asyncio.get_running_loop().call_later(seconds, self._give_up, user, client)

    def _stop_waiting(self, user: str, client: str) -> None:
        if timer := self._absent[user].pop(client, None):
            timer.cancel()

    def _give_up(self, user: str, client: str) -> None:
        self._stop_waiting(user, client)
        self._start_freeing(user, client, has_left=False)

    def _start_freeing(self, user: str, client: str, has_left: bool) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(self._free(user, client, has_left)))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _free(self, user: str, client: str, has_left: bool) -> None:
        """Free a client's state. One that has not left may yet retry, so its receipts stay."""
        account, workspaces = self._runtime.accounts.of(user), self._runtime.workspaces
        prefix = sequence_name(user, f"{client}-")
        with Caller(account):
            if has_left:
                await effects_of(account).end_sequences(prefix)
            for workspace in workspaces.all():
                is_private = workspace.client == client and workspace.owner is account
                if is_private and (user, client) not in self._streams:
                    try:
                        with contextlib.suppress(WorkspaceNotFoundError):
                            await workspaces.delete(workspace)
                    except Error as error:  # The next survey finds it again.
                        logger.error("a private workspace could not be deleted: %s", error)
            if (user, client) not in self._streams:
                await workspaces.forget_sequences(prefix, for_good=has_left)

    async def _survey(self) -> None:
        """Find the private workspaces of clients that have not attended, as after a restart."""
        while True:
            for workspace in self._runtime.workspaces.all():
                user, client = workspace.owner.user, workspace.client
                is_known = (user, client) in self._streams or client in self._absent[user]
                if client and not is_known:
                    self._wait_for(user, client, LONG_ABSENCE_SECONDS)
            await asyncio.sleep(_SURVEY_SECONDS)
