"""What the calls of every service share: admission, error reports and reaching the workspace."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, ClassVar, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from outboard_protocol import wire
from outboard_protocol.errors import InvalidArgumentError
from outboard_server.execution.scheduling.callers import Caller, current_caller
from outboard_server.execution.scheduling.interrupt import CallInterrupt, forget_frames
from outboard_server.service.admission import Authenticator, Principal
from outboard_server.service.effects import effects_of
from outboard_server.service.failures import report, unless_applied
from outboard_server.service.transfers import Uploads
from outboard_server.state.changes import Change, NewReceipt
from outboard_server.state.contents import Access
from outboard_server.state.occupancy import Purpose
from outboard_server.state.receipts import CallId
from outboard_server.state.runtime import Runtime
from outboard_server.state.workspace import Workspace

Context: TypeAlias = grpc.aio.ServicerContext
Handler = Callable[[Any, Any, Context], Awaitable[Any]]

_Result = TypeVar("_Result")


class Service:
    full_name: ClassVar[str]
    add_to_server: ClassVar[Callable[[Any, grpc.aio.Server], None]]  # from the generated stubs

    def __init__(self, runtime: Runtime, authenticator: Authenticator) -> None:
        self.runtime = runtime
        self.authenticator = authenticator
        self.workers = runtime.workers

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Entered before the first call is served, and left after the last has ended."""
        yield

    def principal(self, context: Context) -> Principal:
        """Admit the caller. A long call does so again and again, as a token may be revoked."""
        return self.authenticator.admit(dict(context.invocation_metadata()))

    def workspace(self, context: Context, needs: Access = "write") -> Workspace:
        """The call's workspace, if the caller may use it so. It may not be loaded."""
        return self.principal(context).workspace(needs)

    def uploads(self, context: Context, needs: Access = "write") -> Uploads:
        return Uploads(self.runtime.room, self.workspace(context, needs))

    def unloaded(self, context: Context) -> Workspace:
        """The workspace, for a writer who has seen nothing that it lost and needs no contents."""
        workspace = self.workspace(context)
        workspace.history.require_includes(_metadata(context, wire.SEEN_KEY))
        return workspace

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
            return await self.runtime.room.using(workspace, purpose, attempt)

    async def prepare(
        self, context: Context, work: Callable[[], _Result], needs: Access = "write"
    ) -> _Result:
        """Work on a thread, without the workspace. The work is done again if it lacks room."""
        spared = self.workspace(context, needs)
        return await self.runtime.room.with_room(lambda: self.workers.in_share(work), spared)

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
        """Look at blobs. This waits for the caller's own run there, and for nobody else's."""
        await self.workers.after_own_work(self.workspace(context, "read"))
        return await self.glance(context, look)

    async def change(
        self, context: Context, prepare: Callable[[Workspace], Change], what: str = "the data"
    ) -> None:
        """Change the workspace in its order, once however often the call is sent."""
        await self.once(
            context,
            lambda workspace, receipt: workspace.apply(
                prepare(workspace)._replace(receipt=receipt), what
            ),
        )

    async def once(
        self, context: Context, commit: Callable[[Workspace, NewReceipt | None], None]
    ) -> None:
        """Like `change`, for work that makes its own commit, with the answer."""
        receipt = self.receipt(context)

        def unless_done(workspace: Workspace) -> None:
            if not workspace.receipts.has(receipt and receipt.call):
                commit(workspace, receipt)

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
        receipt = self.receipt(context)

        def unless_done() -> Change | None:
            change = None if workspace.receipts.has(receipt and receipt.call) else prepare()
            return change and change._replace(receipt=receipt)

        await self.runtime.workspaces.commit_durably(workspace, unless_done, what)

    def receipt(self, context: Context) -> NewReceipt | None:
        """What the workspace keeps of this call, if its client has given it an id."""
        call = _call_id(context, current_caller.get().account.user)
        return NewReceipt(call) if call else None

    def is_applied(self, context: Context) -> bool:
        """Whether an earlier copy of this call has made its change. If so, it is acknowledged."""
        workspace, receipt = self.workspace(context), self.receipt(context)
        if is_applied := workspace.receipts.has(receipt and receipt.call):
            self.acknowledge(context, workspace)
        return is_applied

    def acknowledge(self, context: Context, workspace: Workspace) -> None:
        """Tell the client which state its change has brought the workspace to."""
        context.set_trailing_metadata(((wire.SEEN_KEY, workspace.history.revision_id),))


def rpc(handler: Handler) -> Handler:
    """Every call admits the caller first, and reports errors by our catalogue."""

    @functools.wraps(handler)
    async def guarded(self: Service, request: Any, context: Context) -> Any:
        user, interrupt, workspace = "", None, None
        try:
            principal = self.principal(context)
            account, user = principal.account, principal.account.user
            if _metadata(context, wire.WORKSPACE_KEY) and not principal.is_owner:
                principal.workspace("read")  # A stranger gets one answer, whatever the request.
            if isinstance(request, InvalidArgumentError):  # from `Parsing`
                raise request
            if call := _call_id(context, user):
                workspace = principal.workspace_if_any()
            # An upload commits only within `using`, so nobody need wait for its parsing.
            is_upload = not isinstance(request, Message)
            async with asyncio.timeout(None) as scope:
                with (
                    account.counting_call(),
                    Caller(account, interrupt := CallInterrupt(scope)),
                    contextlib.nullcontext() if is_upload else _recording(context),
                ):
                    return await handler(self, request, context)
        except Exception as exception:
            failure = (interrupt and interrupt.reason_for_abort) or exception
            if workspace:
                failure = unless_applied(failure, workspace, call)
            report(failure, context, handler.__name__, user)
            forget_frames(exception)
        except BaseException as cancellation:
            forget_frames(cancellation)
            raise

    return guarded


def _recording(context: Context) -> contextlib.AbstractContextManager[None]:
    """Within, a call that has an id can be stopped by it, and what it commits is recorded."""
    if (call := _call_id(context)) is None:
        return contextlib.nullcontext()
    caller = current_caller.get()
    return effects_of(caller.account).recording(call.sequence, call.number, caller)


def _call_id(context: Context, user: str = "") -> CallId | None:
    """In a workspace's receipts, where users meet, a sequence's name starts with its user's."""
    sequence, _, number = _metadata(context, wire.CALL_KEY)[:200].rpartition(".")
    if not (sequence and number.isascii() and number.isdigit() and int(number) < 2**64):
        return None
    return CallId(f"{user}/{sequence}" if user else sequence, int(number), int(number))


def _metadata(context: Context, key: str) -> str:
    return dict(context.invocation_metadata()).get(key, "")
