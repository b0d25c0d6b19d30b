"""What the calls of every service share: admission, error reports and finding the workspace."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, ClassVar, TypeAlias

import grpc

from outboard import wire
from outboard.errors import InvalidArgumentError
from outboard_server.box import Box
from outboard_server.quotas.accounts import Caller, current_caller
from outboard_server.service.admission import Gate, Ticket
from outboard_server.service.failures import reported_to
from outboard_server.state.contents import Access
from outboard_server.state.receipts import CallId
from outboard_server.state.workspace import Workspace

Context: TypeAlias = grpc.aio.ServicerContext
Handler = Callable[[Any, Any, Context], Awaitable[Any]]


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
        """The call's workspace, if the caller may use it so, and has seen nothing that it lost."""
        workspace = self.ticket(context).workspace(needs)
        workspace.history.require_includes(_metadata(context, wire.SEEN_KEY))
        return workspace

    async def change(
        self, context: Context, workspace: Workspace, work: Callable[[], None]
    ) -> None:
        """Change a workspace in its order, once however often the call is sent, and acknowledge."""
        self.workspace(context)  # an upload may have outlasted the right to make it
        lane, _, number = _metadata(context, wire.CALL_KEY)[:200].rpartition(".")
        call = None
        if lane and number.isascii() and number.isdigit():
            call = CallId(f"{current_caller.get().account.user}/{lane}", int(number), int(number))
        await self.workers.in_order(workspace, lambda: workspace.once(call, work))
        self.acknowledge(context, workspace)

    def acknowledge(self, context: Context, workspace: Workspace) -> None:
        """Tell the client which state its change has brought the workspace to."""
        context.set_trailing_metadata(((wire.SEEN_KEY, workspace.history.mark),))


def rpc(handler: Handler) -> Handler:
    """Every call admits the caller first, and reports errors by our catalogue."""

    @functools.wraps(handler)
    async def guarded(self: Service, request: Any, context: Context) -> Any:
        async with reported_to(context, handler.__name__):
            ticket = self.ticket(context)
            if isinstance(request, InvalidArgumentError):  # from `Parsing`
                raise request
            current_caller.set(caller := Caller(ticket.account))
            with ticket.account.counting_call(), caller.held:
                await ticket.load_workspace()
                return await handler(self, request, context)

    return guarded


def _metadata(context: Context, key: str) -> str:
    return dict(context.invocation_metadata()).get(key, "")
