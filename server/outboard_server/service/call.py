"""One admitted RPC, and the ways in which it can read or change its workspace."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

import grpc
import numpy as np

from outboard_protocol import wire
from outboard_protocol.errors import InvalidArgumentError
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.service.admission import Principal
from outboard_server.service.effects import effects_of
from outboard_server.service.transfers import Uploads
from outboard_server.state.changes import Change, NewReceipt
from outboard_server.state.contents import Access
from outboard_server.state.receipts import CallId, sequence_name
from outboard_server.state.runtime import Runtime
from outboard_server.state.swapping import Purpose
from outboard_server.state.workspace import Workspace

_Result = TypeVar("_Result")


class Call:
    """What a servicer's method gets in place of gRPC's context."""

    def __init__(
        self,
        runtime: Runtime,
        principal: Principal,
        context: grpc.aio.ServicerContext,
        metadata: Mapping[str, str],
    ) -> None:
        self.runtime = runtime
        self.principal = principal
        self.user = principal.account.user
        self.metadata = metadata
        self.id = _call_id(self.user, metadata.get(wire.CALL_KEY, ""))  # the same in each retry
        self.write: Callable[[Any], Awaitable[None]] = context.write
        self._context = context

    def workspace(self, needs: Access = "write") -> Workspace:
        """Return the call's workspace, loaded or not, or raise if the user lacks that access."""
        return self.principal.workspace(needs)

    def require_seen(self, workspace: Workspace) -> Workspace:
        """Raise if a crash has undone a change of the workspace that the client has seen."""
        workspace.history.require_includes(self.metadata.get(wire.SEEN_KEY, ""))
        return workspace

    def uploads(self, needs: Access = "write") -> Uploads:
        return Uploads(self.runtime.memory, self.workspace(needs))

    async def receive(self) -> Any:
        """Return the request of a call that has only one."""
        if (request := await self._context.read()) is grpc.aio.EOF:
            raise InvalidArgumentError("the call has no request")
        return request

    async def send(self, header: Any, arrays: Iterable[np.ndarray]) -> None:
        """Stream arrays in the `data` of messages, the first of which is `header`."""
        chunks = wire.chunks(arrays)
        header.data = next(chunks)
        await self.write(header)
        for chunk in chunks:
            await self.write(type(header)(data=chunk))

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """Within this block, the client can stop the call by its id and ask what it committed."""
        return effects_of(self.principal.account).recording(self.id, current_caller.get())

    async def using(
        self,
        purpose: Purpose,
        work: Callable[[Workspace], Awaitable[_Result]],
        needs: Access | None = None,
    ) -> _Result:
        """Do work while the workspace is loaded. The methods below are built on this one.

        The work is done again if it lacks memory, and must not wait for the client.
        """
        workspace = self.workspace(needs or ("read" if purpose == "read" else "write"))
        with self.recording():
            return await self.runtime.memory.using(
                workspace, purpose, lambda: work(self.require_seen(workspace))
            )

    async def prepare(self, work: Callable[[], _Result], needs: Access = "write") -> _Result:
        """Do work that needs no workspace on a thread, and again if it lacks memory."""
        memory, workers = self.runtime.memory, self.runtime.workers
        return await memory.reclaiming(lambda: workers.in_share(work), self.workspace(needs))

    async def peek(self, look: Callable[[Workspace], _Result]) -> _Result:
        """Look at the workspace on the event loop. `look` must be quick, and take no lock."""

        async def peek(workspace: Workspace) -> _Result:
            return look(workspace)

        return await self.using("read", peek)

    async def read(self, look: Callable[[Workspace], _Result]) -> _Result:
        """Look at the workspace on a thread, without waiting for any run."""
        in_share = self.runtime.workers.in_share
        return await self.using("read", lambda workspace: in_share(lambda: look(workspace)))

    async def read_blobs(self, look: Callable[[Workspace], _Result]) -> _Result:
        """Like `read`, after the user's own run there has ended. Nobody else's is waited for."""
        await self.runtime.workers.after_own_work(self.workspace("read"))
        return await self.read(look)

    async def change(self, prepare: Callable[[Workspace], Change], what: str = "the data") -> None:
        """Make a change in the workspace's order, and only once however often the call is sent."""

        def commit(workspace: Workspace, receipt: NewReceipt | None) -> None:
            workspace.apply(prepare(workspace)._replace(receipt=receipt), what)

        await self.once(commit)

    async def once(self, commit: Callable[[Workspace, NewReceipt | None], None]) -> None:
        """Like `change`, for work that commits by itself. It must commit the receipt too."""

        def unless_done(workspace: Workspace) -> None:
            if not workspace.receipts.has(self.id):
                commit(workspace, self.id and NewReceipt(self.id))

        async def in_order(workspace: Workspace) -> None:
            await self.runtime.workers.in_order(workspace, lambda: unless_done(workspace))
            self.report_revision(workspace)

        await self.using("change", in_order)

    async def change_durably(
        self, workspace: Workspace, prepare: Callable[[], Change | None], what: str = ""
    ) -> None:
        """Make a change after it is on disk, and only once however often the call is sent."""

        def unless_done() -> Change | None:
            change = None if workspace.receipts.has(self.id) else prepare()
            return change and change._replace(receipt=self.id and NewReceipt(self.id))

        await self.runtime.workspaces.commit_durably(workspace, unless_done, what)

    async def publish(self, prepare: Callable[[Workspace], Change], what: str = "the data") -> None:
        """Like `change`, but on disk first. It is for what applications call.

        Nothing could tell those that a crash had brought an earlier model back.
        """
        if not self.runtime.workspaces.has_disk:
            return await self.change(prepare, what)

        async def in_order(workspace: Workspace) -> None:
            def unless_empty() -> Change | None:
                return change if (change := prepare(workspace)).is_revision else None

            async with self.runtime.workers.exclusive(workspace):
                await self.change_durably(workspace, unless_empty, what)
            self.report_revision(workspace)

        await self.using("change", in_order)

    def is_applied(self) -> bool:
        """Whether an earlier copy of this call has made its change. If so, report the revision."""
        workspace = self.workspace()
        if is_applied := workspace.receipts.has(self.id):
            self.report_revision(workspace)
        return is_applied

    def report_revision(self, workspace: Workspace) -> None:
        """Tell the client which revision its change has brought the workspace to."""
        self._context.set_trailing_metadata(((wire.SEEN_KEY, workspace.history.revision_id),))


def _call_id(user: str, text: str) -> CallId | None:
    """Parse "SEQUENCE.NUMBER". Such a call acknowledges all earlier ones of its sequence."""
    sequence, _, number = text[:200].rpartition(".")
    if not (sequence and number.isascii() and number.isdigit() and int(number) < 2**64):
        return None
    return CallId(sequence_name(user, sequence), int(number), int(number))
