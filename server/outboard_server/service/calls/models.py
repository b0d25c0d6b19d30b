"""The calls of protos/outboard/v1/models.proto."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np

from outboard_protocol import limits, wire
from outboard_protocol.errors import InvalidArgumentError
from outboard_protocol.limits import check_model_name
from outboard_protocol.v1 import models_pb2 as pb
from outboard_protocol.v1.models_pb2_grpc import add_ModelsServicer_to_server
from outboard_server.compiler.onnx.exporting import export
from outboard_server.compiler.onnx.importing import Import, as_range
from outboard_server.compiler.onnx.model import Model
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.service.base import Context, Service, rpc
from outboard_server.service.transfers import Uploads, header_of
from outboard_server.state import models
from outboard_server.state.changes import feeding
from outboard_server.state.workspace import Workspace


class Models(Service):
    full_name = "outboard.v1.Models"
    add_to_server = add_ModelsServicer_to_server

    @rpc
    async def LoadModel(
        self, requests: AsyncIterator[pb.LoadModelRequest], context: Context
    ) -> None:
        self.workspace(context)
        header = await header_of(requests)
        name = check_model_name(header.name)
        model, blobs = await self._import(header, requests, context)
        # The file and the import's working memory are gone, and their charges give way to this.
        caller = current_caller.get()
        caller.release_all()
        caller.charge(model.nbytes + sum(array.nbytes for array in blobs.values()))
        await self.change(
            context,
            lambda found: models.adding(found.contents, name, model, blobs, header.replace),
            "the model",
        )

    @rpc
    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> None:
        model = await self.glance(context, lambda workspace: _lease(workspace, request.name))
        if request.known_version == model.version:
            await context.write(pb.GetModelResponse(version=model.version))
            return
        serialized, constants = model.graph
        header = pb.GetModelResponse(
            version=model.version,
            description=model.description,
            graph_bytes=len(serialized),
            constants=map(wire.encode_spec, constants),
        )
        await _send(context, header, [np.frombuffer(serialized, np.uint8), *constants])

    @rpc
    async def ListModels(self, request: object, context: Context) -> pb.ListModelsResponse:
        names = await self.peek(context, lambda workspace: sorted(workspace.contents.models))
        return pb.ListModelsResponse(names=names)

    @rpc
    async def DeleteModel(
        self, request: pb.DeleteModelRequest, context: Context
    ) -> pb.DeleteModelResponse:
        await self.change(context, lambda found: models.deleting(found.contents, request.name))
        return pb.DeleteModelResponse()

    @rpc
    async def ExportModel(self, request: pb.ExportModelRequest, context: Context) -> None:
        path = limits.check_name(request.external_path, "data file")

        def fetch(workspace: Workspace) -> tuple[Model, dict[str, np.ndarray]]:
            with workspace.lock:
                model = _lease(workspace, request.name)
                names = model.description.blobs
                return model, dict(zip(names, workspace.fetch(names), strict=True))

        model, blobs = await self.read(context, fetch)

        def encode() -> tuple[list[np.ndarray], list[np.ndarray]]:
            meter = current_caller.get().meter("exporting the model")
            return export(model, blobs, path, request.external_data, meter)

        file, external = await self.prepare(context, encode, "read")
        header = pb.ExportModelResponse(
            file_bytes=sum(piece.nbytes for piece in file),
            external_bytes=sum(piece.nbytes for piece in external),
        )
        await _send(context, header, [*file, *external])

    @rpc
    async def FeedBlobs(
        self, requests: AsyncIterator[pb.Blobs], context: Context
    ) -> pb.FeedBlobsResponse:
        if self.is_applied(context):  # There may be no room for its data a second time.
            return pb.FeedBlobsResponse()
        uploads = self.uploads(context)
        header = await header_of(requests)
        names = [limits.check_name(name, "blob") for name in header.names]
        if not len(set(names)) == len(names) == len(header.specs):
            raise InvalidArgumentError("each blob needs a name of its own, and one spec")
        arrays = dict(
            zip(names, await uploads.tensors(header.specs, header, requests), strict=True)
        )
        await self.change(context, lambda _: feeding(arrays))
        return pb.FeedBlobsResponse()

    @rpc
    async def FetchBlobs(self, request: pb.FetchBlobsRequest, context: Context) -> None:
        names = list(dict.fromkeys(request.names))
        arrays = await self.read(context, lambda workspace: workspace.fetch(names))
        await _send(context, pb.Blobs(names=names, specs=map(wire.encode_spec, arrays)), arrays)

    async def _import(
        self,
        header: pb.LoadModelRequest,
        rest: AsyncIterator[pb.LoadModelRequest],
        context: Context,
    ) -> tuple[Model, dict[str, np.ndarray]]:
        """Receive the file, ask for its external data, and make the model and its blobs."""
        uploads = self.uploads(context)
        file = await _receive_file(uploads, header, rest)

        def begin() -> Import:
            return Import(header.name, file, current_caller.get().meter("importing the model"))

        begun = [await self.prepare(context, begin)]
        locations = begun[0].external
        await context.write(pb.LoadModelResponse(external=map(as_range, locations)))
        specs = [wire.encode_spec(location.spec) for location in locations]
        external = await uploads.tensors(specs, pb.LoadModelRequest(), rest)
        # An import that lacks room is spoilt, so each further attempt begins a new one.
        return await self.prepare(
            context, lambda: (begun.pop() if begun else begin()).finish(external)
        )


async def _receive_file(
    uploads: Uploads, header: pb.LoadModelRequest, rest: AsyncIterator[pb.LoadModelRequest]
) -> np.ndarray:
    if header.file_bytes >= 2**31:
        raise InvalidArgumentError("the file is not an ONNX model: those are under 2 GiB")
    as_bytes = wire.TensorSpec(np.dtype(np.uint8), (header.file_bytes,))
    assembler, _ = await uploads.assembler([as_bytes])
    assembler.add(header.data)
    while assembler.missing and (message := await anext(aiter(rest), None)):
        assembler.add(message.data)
    return assembler.arrays()[0]


def _lease(workspace: Workspace, name: str) -> Model:
    with workspace.lock:
        workspace.lease([model := models.find(workspace.contents, name)])
    return model


async def _send(context: Context, header: Any, arrays: Sequence[np.ndarray]) -> None:
    chunks = wire.chunks(arrays)
    header.data = next(chunks)
    await context.write(header)
    for chunk in chunks:
        await context.write(type(header)(data=chunk))
