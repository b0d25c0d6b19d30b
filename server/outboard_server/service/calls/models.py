"""The calls of protos/outboard/v1/models.proto."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np

from outboard import limits, wire
from outboard.errors import InvalidArgumentError
from outboard.models.names import check_model_name
from outboard.v1 import graph_pb2
from outboard.v1 import models_pb2 as pb
from outboard.v1.models_pb2_grpc import add_ModelsServicer_to_server
from outboard_kernels.cpu.memory import require_host_memory
from outboard_server.models import catalogue
from outboard_server.models.exporting import export
from outboard_server.models.importing import Import, as_range
from outboard_server.models.model import Model
from outboard_server.quotas.accounts import current_caller
from outboard_server.service.base import Context, Service, rpc
from outboard_server.service.transfers import assembler_for, header_of, receive


class Models(Service):
    full_name = "outboard.v1.Models"
    add_to_server = add_ModelsServicer_to_server

    @rpc
    async def LoadModel(
        self, requests: AsyncIterator[pb.LoadModelRequest], context: Context
    ) -> None:
        workspace = self.workspace(context)
        header = await header_of(requests)
        name = check_model_name(header.name)
        importing = await self._receive_file(header, requests)
        locations = await self.workers.in_share(importing.prepare)
        await context.write(pb.LoadModelResponse(external=map(as_range, locations)))

        specs = [wire.encode_spec(location.spec) for location in locations]
        external = await receive(specs, pb.LoadModelRequest(), requests)
        caller, paid = current_caller.get(), header.file_bytes + sum(a.nbytes for a in external)

        def reserve(nbytes: int) -> None:
            """A model may use the same bytes for many tensors."""
            excess = max(0, nbytes - paid)
            caller.held.enter_context(caller.account.memory.charge(excess, "the model"))
            require_host_memory(excess)

        model, blobs = await self.workers.in_share(lambda: importing.finish(external, reserve))
        await self.change(
            context, workspace, lambda: catalogue.add(workspace, name, model, blobs, header.replace)
        )

    @rpc
    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> None:
        model = catalogue.find(self.workspace(context, "read"), request.name)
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
        return pb.ListModelsResponse(names=sorted(self.workspace(context, "read").models))

    @rpc
    async def DeleteModel(
        self, request: pb.DeleteModelRequest, context: Context
    ) -> pb.DeleteModelResponse:
        workspace = self.workspace(context)
        await self.change(context, workspace, lambda: catalogue.delete(workspace, request.name))
        return pb.DeleteModelResponse()

    @rpc
    async def ExportModel(self, request: pb.ExportModelRequest, context: Context) -> None:
        workspace = self.workspace(context, "read")
        path = limits.check_name(request.external_path, "data file")

        def fetch() -> tuple[Model, dict[str, np.ndarray]]:
            model = catalogue.find(workspace, request.name)
            return model, {blob: workspace.fetch(blob) for blob in model.description.blobs}

        model, blobs = await self.workers.in_order(workspace, fetch)
        file, external = await self.workers.in_share(
            lambda: export(model, blobs, path, request.external_data)
        )
        header = pb.ExportModelResponse(
            file_bytes=len(file), external_bytes=sum(piece.nbytes for piece in external)
        )
        await _send(context, header, [np.frombuffer(file, np.uint8), *external])

    @rpc
    async def FeedBlobs(
        self, requests: AsyncIterator[pb.Blobs], context: Context
    ) -> pb.FeedBlobsResponse:
        workspace = self.workspace(context)
        header = await header_of(requests)
        names = [limits.check_name(name, "blob") for name in header.names]
        if not len(set(names)) == len(names) == len(header.specs):
            raise InvalidArgumentError("each blob needs a name of its own, and one spec")
        arrays = dict(zip(names, await receive(header.specs, header, requests), strict=True))
        await self.change(context, workspace, lambda: workspace.feed_together(arrays))
        return pb.FeedBlobsResponse()

    @rpc
    async def FetchBlobs(self, request: pb.FetchBlobsRequest, context: Context) -> None:
        workspace = self.workspace(context, "read")
        names = list(dict.fromkeys(request.names))
        arrays = await self.workers.in_order(workspace, lambda: list(map(workspace.fetch, names)))
        await _send(context, pb.Blobs(names=names, specs=map(wire.encode_spec, arrays)), arrays)

    async def _receive_file(
        self, header: pb.LoadModelRequest, rest: AsyncIterator[pb.LoadModelRequest]
    ) -> Import:
        """Its bytes are let go as soon as they are parsed."""
        if header.file_bytes >= 2**31:
            raise InvalidArgumentError("the file is not an ONNX model: those are under 2 GiB")
        as_bytes = graph_pb2.TensorSpec(dtype=graph_pb2.DTYPE_UINT8, shape=[header.file_bytes])
        assembler = assembler_for([as_bytes])
        assembler.add(header.data)
        while assembler.missing and (message := await anext(aiter(rest), None)):
            assembler.add(message.data)
        return await self.workers.in_share(lambda: Import(header.name, *assembler.arrays()))


async def _send(context: Context, header: Any, arrays: Sequence[np.ndarray]) -> None:
    chunks = wire.chunks(arrays)
    header.data = next(chunks)
    await context.write(header)
    for chunk in chunks:
        await context.write(type(header)(data=chunk))
