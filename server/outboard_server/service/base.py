"""What the calls of every service share: admission, error reports and reaching the workspace."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, ClassVar, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from outboard import wire
from outboard.errors import InvalidArgumentError
from outboard_server.box import Box
from outboard_server.scheduling.callers import Caller, current_caller
from outboard_server.scheduling.interrupt import forget_frames
from outboard_server.service.admission import Gate, Ticket
from outboard_server.service.failures import report
from outboard_server.service.ledger import ledger_of
from outboard_server.service.transfers import Uploads
from outboard_server.state.changes import Answer, Change
from outboard_server.state.contents import Access
from outboard_server.state.receipts import CallId
from outboard_server.state.room import Purpose
from outboard_server.state.workspace import Workspace

Context: TypeAlias = grpc.aio.ServicerContext
Handler = Callable[[Any, Any, Context], Awaitable[Any]]

_Result = TypeVar("_Result")


class Service:
    full_name: ClassVar[str]
    add_to_server: ClassVar[Callable[[Any, grpc.aio.Server], None]]  # from the generated stubs

    def __init__(self, box: Box, gate: Gate) -> None:
        self.box = box
        self.gate = gate
        self.workers = box.workers

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Entered before the first call is served, and left after the last has ended."""
        yield

    def ticket(self, context: Context) -> Ticket:
        """Admit the caller. A long call does so again and again, as a token may be revoked."""
        return self.gate.admit(dict(context.invocation_metadata()))

    def workspace(self, context: Context, needs: Access = "write") -> Workspace:
        """The call's workspace, if the caller may use it so. It may not be loaded."""
        return self.ticket(context).workspace(needs)

    def uploads(self, context: Context, needs: Access = "write") -> Uploads:
        return Uploads(self.box.room, self.workspace(context, needs))

    async def using(
        self,
        context: Context,
        purpose: Purpose,
        work: Callable[[Workspace], Awaitable[_Result]],
        needs: Access | None = None,
    ) -> _Result:
        """Work on the loaded workspace, if the caller has seen nothing that it has lost.

        The work is done again if it lacks room, and must not wait for the client.
        """
        workspace = self.workspace(context, needs or ("read" if purpose == "read" else "write"))

        def attempt() -> Awaitable[_Result]:
            workspace.history.require_includes(_metadata(context, wire.SEEN_KEY))
            return work(workspace)

        with _recording(context):
            return await self.box.room.using(workspace, purpose, attempt)

    async def prepare(
        self, context: Context, work: Callable[[], _Result], needs: Access = "write"
    ) -> _Result:
        """Work on a thread, without the workspace. The work is done again if it lacks room."""
        spared = self.workspace(context, needs)
        return await self.box.room.with_room(lambda: self.workers.in_share(work), spared)

    async def peek(self, context: Context, look: Callable[[Workspace], _Result]) -> _Result:
        """Take a quick look, on the event loop."""

        async def peek(workspace: Workspace) -> _Result:
            return look(workspace)

        return await self.using(context, "read", peek)

    async def glance(self, context: Context, look: Callable[[Workspace], _Result]) -> _Result:
        """Look on a thread, which may take the workspace's lock, without waiting for any run."""
        return await self.using(
            context, "read", lambda workspace: self.workers.in_share(lambda: look(workspace))
        )

    async def read(self, context: Context, look: Callable[[Workspace], _Result]) -> _Result:
        """Look at blobs. A writer does so after the changes before it, and a reader at once."""
        if not self.workspace(context, "read").may_write(current_caller.get().account.user):
            return await self.glance(context, look)
        return await self.using(
            context, "read", lambda found: self.workers.in_order(found, lambda: look(found))
        )

    async def change(
        self, context: Context, prepare: Callable[[Workspace], Change], what: str = "the data"
    ) -> None:
        """Change the workspace in its order, once however often the call is sent."""
        await self.once(
            context,
            lambda workspace, answer: workspace.apply(
                prepare(workspace)._replace(answer=answer), what
            ),
        )

    async def once(
        self, context: Context, commit: Callable[[Workspace, Answer | None], None]
    ) -> None:
        """Like `change`, for work that makes its own commit, with the answer."""
        answer = self.answer(context)

        def unless_done(workspace: Workspace) -> None:
            if not workspace.receipts.has(answer and answer.call):
                commit(workspace, answer)

        async def in_order(workspace: Workspace) -> None:
            await self.workers.in_order(workspace, lambda: unless_done(workspace))
            self.acknowledge(context, workspace)

        await self.using(context, "change", in_order)

    async def change_durably(
        self,
        context: Context,
        workspace: Workspace,
        prepare: Callable[[], Change | None],
        what: str = "",
    ) -> None:
        """Make a change once it is on disk, and once however often the call is sent."""
        answer = self.answer(context)

        def unless_done() -> Change | None:
            change = None if workspace.receipts.has(answer and answer.call) else prepare()
            return change and change._replace(answer=answer)

        await self.box.workspaces.commit_durably(workspace, unless_done, what)

    def answer(self, context: Context) -> Answer | None:
        """What the workspace keeps of this call, if its client has given it an id."""
        if (call := _call_id(context)) is None:
            return None
        return Answer(call._replace(lane=f"{current_caller.get().account.user}/{call.lane}"))

    def acknowledge(self, context: Context, workspace: Workspace) -> None:
        """Tell the client which state its change has brought the workspace to."""
        context.set_trailing_metadata(((wire.SEEN_KEY, workspace.history.mark),))


def rpc(handler: Handler) -> Handler:
    """Every call admits the caller first, and reports errors by our catalogue."""

    @functools.wraps(handler)
    async def guarded(self: Service, request: Any, context: Context) -> Any:
        user = ""
        try:
            ticket = self.ticket(context)
            account, user = ticket.account, ticket.account.user
            if _metadata(context, wire.WORKSPACE_KEY) and not ticket.is_owner:
                ticket.workspace("read")  # A stranger gets one answer, whatever the request.
            if isinstance(request, InvalidArgumentError):  # from `Parsing`
                raise request
            with account.counting_call(), Caller(account):
                # An upload commits only within `using`, so nobody need wait for its parsing.
                is_upload = not isinstance(request, Message)
                with contextlib.nullcontext() if is_upload else _recording(context):
                    return await handler(self, request, context)
        except Exception as exception:
            report(exception, context, handler.__name__, user)
        except BaseException as cancellation:
            forget_frames(cancellation)
            raise

    return guarded


def _recording(context: Context) -> contextlib.AbstractContextManager[None]:
    """Within, a call that has an id can be stopped by it, and what it commits is in the ledger."""
    if (call := _call_id(context)) is None:
        return contextlib.nullcontext()
    caller = current_caller.get()
    return ledger_of(caller.account).recording(call.lane, call.number, caller)


def _call_id(context: Context) -> CallId | None:
    lane, _, number = _metadata(context, wire.CALL_KEY)[:200].rpartition(".")
    if not (lane and number.isascii() and number.isdigit() and int(number) < 2**64):
        return None
    return CallId(lane, int(number), int(number))


def _metadata(context: Context, key: str) -> str:
    return dict(context.invocation_metadata()).get(key, "")
