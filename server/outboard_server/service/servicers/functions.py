"""The RPCs of protos/outboard/v1/functions.proto."""

from collections.abc import AsyncIterator

import numpy as np

from outboard_protocol import limits, wire
from outboard_protocol.errors import FunctionNotFoundError, quoted, suggestion
from outboard_protocol.v1 import functions_pb2 as pb
from outboard_server.compiler.decoding import DECODING, decode_module
from outboard_server.compiler.graph.module import Module
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.service.call import Call
from outboard_server.service.servicer import Servicer
from outboard_server.service.transfers import header_of
from outboard_server.state import graphs
from outboard_server.state.changes import Change
from outboard_server.state.contents import SavedFunction
from outboard_server.state.workspace import Workspace


class Functions(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["Functions"]

    async def SaveFunction(
        self, requests: AsyncIterator[pb.SavedFunction], call: Call
    ) -> pb.SaveFunctionResponse:
        uploads = call.uploads()
        header = await header_of(requests)
        name = limits.check_name(header.name, "function")
        arrays = await uploads.graph(header, requests)

        def decode() -> tuple[Module, list[np.ndarray]]:
            module = decode_module(arrays[0].data, arrays[1:], current_caller.get().meter(DECODING))
            return module, graphs.signed(module, arrays)

        module, signed = await call.prepare(decode)
        saved = SavedFunction(header.interface.SerializeToString(), signed)

        def saving(workspace: Workspace) -> Change:
            workspace.require_current(module)
            return Change(saved_functions={name: saved})

        await call.publish(saving, "the function")
        return pb.SaveFunctionResponse()

    async def LoadFunction(self, request: pb.FunctionName, call: Call) -> None:
        def lease(workspace: Workspace) -> SavedFunction:
            with workspace.lock:
                workspace.lease([saved := _find(workspace, request.name)])
            return saved

        saved = await call.read(lease)
        if request.known_version == saved.version:
            await call.write(pb.SavedFunction(version=saved.version))
            return
        arrays = saved.arrays
        header = pb.SavedFunction(
            name=request.name,
            interface=pb.Interface.FromString(saved.interface),
            version=saved.version,
            graph_bytes=arrays[0].size,
            constants=map(wire.encode_spec, arrays[1:]),
        )
        await call.send(header, arrays)

    async def ListFunctions(self, request: object, call: Call) -> pb.ListFunctionsResponse:
        names = await call.peek(lambda found: sorted(found.contents.saved_functions))
        return pb.ListFunctionsResponse(names=names)

    async def DeleteFunction(
        self, request: pb.FunctionName, call: Call
    ) -> pb.DeleteFunctionResponse:
        def deleting(workspace: Workspace) -> Change:
            _find(workspace, request.name)
            return Change(saved_functions={request.name: None})

        await call.publish(deleting)
        return pb.DeleteFunctionResponse()


def _find(workspace: Workspace, name: str) -> SavedFunction:
    if (saved := workspace.contents.saved_functions.get(name)) is None:
        hint = suggestion(name, list(workspace.contents.saved_functions))
        raise FunctionNotFoundError(f"there is no saved function {quoted(name)}{hint}")
    return saved
