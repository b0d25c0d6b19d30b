"""The RPCs of protos/outboard/v1/models.proto."""

from collections.abc import AsyncIterator

import numpy as np

from outboard_protocol import limits, wire
from outboard_protocol.errors import InvalidArgumentError
from outboard_protocol.v1 import models_pb2 as pb
from outboard_server.compiler.onnx.exporting import export
from outboard_server.compiler.onnx.importing import Import, as_range
from outboard_server.compiler.onnx.model import Model
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.service.call import Call
from outboard_server.service.servicer import Servicer
from outboard_server.service.transfers import Uploads, header_of
from outboard_server.state import models
from outboard_server.state.changes import feeding
from outboard_server.state.workspace import Workspace


class Models(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["Models"]

    async def LoadModel(self, requests: AsyncIterator[pb.LoadModelRequest], call: Call) -> None:
        call.workspace()
        header = await header_of(requests)
        name = limits.check_model_name(header.name)
        model, blobs = await self._import(header, requests, call)
        # The file and the import's working memory are gone, and their charges give way to this.
        caller = current_caller.get()
        caller.release_all()
        caller.charge(model.nbytes + sum(array.nbytes for array in blobs.values()))
        await call.publish(
            lambda found: models.adding(found.contents, name, model, blobs, header.replace),
            "the model",
        )

    async def GetModel(self, request: pb.GetModelRequest, call: Call) -> None:
        model = await call.read(lambda workspace: _lease(workspace, request.name))
        if request.known_version == model.version:
            await call.write(pb.GetModelResponse(version=model.version))
            return
        serialized, constants = model.graph
        header = pb.GetModelResponse(
            version=model.version,
            description=model.description,
            graph_bytes=len(serialized),
            constants=map(wire.encode_spec, constants),
        )
        await call.send(header, [np.frombuffer(serialized, np.uint8), *constants])

    async def ListModels(self, request: object, call: Call) -> pb.ListModelsResponse:
        names = await call.peek(lambda workspace: sorted(workspace.contents.models))
        return pb.ListModelsResponse(names=names)

    async def DeleteModel(
        self, request: pb.DeleteModelRequest, call: Call
    ) -> pb.DeleteModelResponse:
        await call.publish(lambda found: models.deleting(found.contents, request.name))
        return pb.DeleteModelResponse()

    async def ExportModel(self, request: pb.ExportModelRequest, call: Call) -> None:
        path = limits.check_name(request.external_path, "data file")

        def fetch(workspace: Workspace) -> tuple[Model, dict[str, np.ndarray]]:
            with workspace.lock:
                model = _lease(workspace, request.name)
                names = model.description.blobs
                return model, dict(zip(names, workspace.fetch(names), strict=True))

        model, blobs = await call.read_blobs(fetch)

        def encode() -> tuple[list[np.ndarray], list[np.ndarray]]:
            meter = current_caller.get().meter("exporting the model")
            return export(model, blobs, path, request.external_data, meter)

        file, external = await call.prepare(encode, "read")
        header = pb.ExportModelResponse(
            file_bytes=sum(piece.nbytes for piece in file),
            external_bytes=sum(piece.nbytes for piece in external),
        )
        await call.send(header, [*file, *external])

    async def FeedBlobs(
        self, requests: AsyncIterator[pb.Blobs], call: Call
    ) -> pb.FeedBlobsResponse:
        if call.is_applied():  # There may be no room for its data a second time.
            return pb.FeedBlobsResponse()
        uploads = call.uploads()
        header = await header_of(requests)
        names = [limits.check_name(name, "blob") for name in header.names]
        if not len(set(names)) == len(names) == len(header.specs):
            raise InvalidArgumentError("each blob needs a name of its own, and one spec")
        arrays = await uploads.tensors(header.specs, header, requests)

        def may_replace_weights(workspace: Workspace) -> bool:
            contents = workspace.contents
            is_served = bool(contents.models or contents.saved_functions)
            return is_served and any(name in contents.blobs for name in names)

        change = call.publish if await call.peek(may_replace_weights) else call.change
        await change(lambda _: feeding(dict(zip(names, arrays, strict=True))))
        return pb.FeedBlobsResponse()

    async def FetchBlobs(self, request: pb.FetchBlobsRequest, call: Call) -> None:
        names = list(dict.fromkeys(request.names))
        arrays = await call.read_blobs(lambda workspace: workspace.fetch(names))
        await call.send(pb.Blobs(names=names, specs=map(wire.encode_spec, arrays)), arrays)

    async def _import(
        self, header: pb.LoadModelRequest, rest: AsyncIterator[pb.LoadModelRequest], call: Call
    ) -> tuple[Model, dict[str, np.ndarray]]:
        """Receive the file, ask for its external data, and make the model and its blobs."""
        uploads = call.uploads()
        file = await _receive_file(uploads, header, rest)

        def begin() -> Import:
            return Import(header.name, file, current_caller.get().meter("importing the model"))

        begun = [await call.prepare(begin)]
        locations = begun[0].external
        await call.write(pb.LoadModelResponse(external=map(as_range, locations)))
        specs = [wire.encode_spec(location.spec) for location in locations]
        external = await uploads.tensors(specs, pb.LoadModelRequest(), rest)
        # An import that ran out of memory cannot go on, so each further attempt begins a new one.
        return await call.prepare(lambda: (begun.pop() if begun else begin()).finish(external))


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
