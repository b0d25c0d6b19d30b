"""The RPCs of protos/outboard/kserve/inference.proto."""

import contextlib
import functools
import importlib.metadata
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import grpc
import numpy as np

from outboard_protocol import errors
from outboard_protocol.errors import ModelNotFoundError, StaleGraphError, quoted
from outboard_protocol.kserve import inference_pb2 as pb
from outboard_server.compiler.onnx.model import Model
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.service.call import Call
from outboard_server.service.failures import as_error
from outboard_server.service.inference import messages
from outboard_server.service.inference.servables import Servable
from outboard_server.service.inference.signatures import Port
from outboard_server.service.monitoring.metrics import INFERENCE_SECONDS
from outboard_server.service.servicer import Servicer
from outboard_server.state.workspace import Workspace

_Result = TypeVar("_Result")

_VERSION = importlib.metadata.version("outboard")
_SMALL_BYTES = 64 << 10  # A message of this size takes less time than a handover to a thread.
# A user who may only call gets one of these, since a run's own message may show names and values.
_CAUSES = {
    errors.ShapeError: "the inputs' shapes do not fit it",
    errors.IndexOutOfRangeError: "an index is out of range",
    errors.CheckError: "one of its checks has failed",
    errors.StaleGraphError: "it was saved for other lengths, blobs or models",
    errors.QuotaError: "your memory quota or your queue is full",
    errors.PermissionDeniedError: "it assigns blobs, or reads some that you may not",
}


class Inference(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    admits_applications = True

    def handler(self, method: Any) -> grpc.RpcMethodHandler:
        if method.name in ("ServerLive", "ServerReady"):  # Probes have no token.
            return grpc.stream_unary_rpc_method_handler(getattr(self, method.name))
        if method.name == "ModelInfer":  # As a stream, it is paid for until its answer is sent.
            return grpc.stream_stream_rpc_method_handler(self.guarded(method, reads_request=False))
        return super().handler(method)

    async def ServerLive(self, *_: object) -> bytes:
        return pb.ServerLiveResponse(live=True).SerializeToString()

    async def ServerReady(self, *_: object) -> bytes:
        return pb.ServerReadyResponse(ready=self.authenticator.admits_users).SerializeToString()

    async def ServerMetadata(self, request: object, call: Call) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(name="outboard", version=_VERSION)

    async def ModelReady(self, request: pb.ModelReadyRequest, call: Call) -> pb.ModelReadyResponse:
        try:
            await _with_servable(
                call, request.name, functools.partial(_version, call, request.version)
            )
        except (errors.NotFoundError, errors.PermissionDeniedError, StaleGraphError):
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    async def ModelMetadata(
        self, request: pb.ModelMetadataRequest, call: Call
    ) -> pb.ModelMetadataResponse:
        async def describe(servable: Servable) -> pb.ModelMetadataResponse:
            is_model = isinstance(servable.definition, Model)
            return pb.ModelMetadataResponse(
                name=request.name,
                versions=[await _version(call, request.version, servable)],
                platform="onnx_onnxv1" if is_model else "outboard_function",
                inputs=_metadata((await _on_thread(call, servable, servable.signature)).inputs),
                outputs=_metadata(await _on_thread(call, servable, servable.outputs)),
            )

        return await _with_servable(call, request.name, describe)

    async def ModelInfer(self, _: object, call: Call) -> None:
        began_at = time.monotonic()
        async with self.arriving[call.user]:
            serialized = await call.receive()
            request = await self._convert(len(serialized), lambda: messages.read(serialized))
        header = request.header
        version, outputs = await _with_servable(
            call, header.model_name, functools.partial(self._run, call, request)
        )
        answer = pb.ModelInferResponse(
            model_name=header.model_name, model_version=version, id=header.id
        )
        nbytes = sum([array.nbytes for array in outputs.values()])
        await call.write(await self._convert(nbytes, lambda: messages.write(answer, outputs)))
        INFERENCE_SECONDS.labels(call.user).observe(time.monotonic() - began_at)

    async def _run(
        self, call: Call, request: messages.Request, servable: Servable
    ) -> tuple[str, dict[str, np.ndarray]]:
        """Return the version that has answered, and the outputs that the request asks for."""
        workspace, wanted = servable.workspace, request.header.model_version
        if wanted:
            await _version(call, wanted, servable)
        signature = servable.known_signature() or await _on_thread(
            call, servable, servable.signature
        )
        inputs = signature.bind(request.inputs, workspace.allows(call.user, "read"))
        selected = signature.select([output.name for output in request.header.outputs])
        optional = tuple(inputs)[len(signature.inputs) :]
        module = servable.known_module(optional) or await _on_thread(
            call, servable, lambda: servable.module(optional)
        )
        interrupt = current_caller.get().interrupt
        with (
            _discreet(call),
            self.runtime.activities.tracking(call.user, workspace.path, interrupt),
        ):
            answer = await self.runtime.batcher.call(workspace, module, list(inputs.values()))
        arrays = cast(list[np.ndarray], answer.outputs.tensors)
        outputs = dict(zip(signature.outputs, arrays, strict=True))
        version = _required(wanted, servable.version(answer.serials))
        return version, {name: outputs[name] for name in selected}

    async def _convert(self, nbytes: int, work: Callable[[], _Result]) -> _Result:
        """Read or write a message, and again if that lacks memory."""

        async def attempt() -> _Result:
            return work() if nbytes <= _SMALL_BYTES else await self.runtime.workers.in_share(work)

        return await self.runtime.memory.reclaiming(attempt)


async def _with_servable(
    call: Call, path: str, use: Callable[[Servable], Awaitable[_Result]]
) -> _Result:
    """Use what a name stands for, and start again if that is replaced meanwhile."""
    *workspace, name = path.split("/", 2)
    try:
        call.principal.turn_to("/".join(workspace))
    except errors.InvalidArgumentError:
        raise ModelNotFoundError(
            f"there is no model {quoted(path)}; a name is WORKSPACE/MODEL or OWNER/WORKSPACE/MODEL"
        ) from None

    async def find(workspace: Workspace) -> Servable | None:
        return Servable.find(workspace, name)

    async def current() -> Servable:
        with _discreet(call):
            servable = await call.using("read", find, "call")
        if servable is None:
            raise ModelNotFoundError(f"there is no model or saved function {quoted(path)}")
        return servable

    servable = await current()
    while True:
        try:
            return await use(servable)
        except (StaleGraphError, errors.BlobNotFoundError):
            if servable == (servable := await current()):
                raise


async def _version(call: Call, wanted: str, servable: Servable) -> str:
    return _required(wanted, await _on_thread(call, servable, servable.current_version))


def _required(wanted: str, version: str) -> str:
    if wanted not in ("", version):
        raise ModelNotFoundError(f"the model has the version {version}, not {quoted(wanted)}")
    return version


async def _on_thread(call: Call, servable: Servable, work: Callable[[], _Result]) -> _Result:
    """Calls go one at a time, so that after a replacement only the first decodes the graph."""
    in_order = call.runtime.workers.in_order
    with _discreet(call):
        return await call.using("read", lambda _: in_order(servable, work), "call")


@contextlib.contextmanager
def _discreet(call: Call) -> Iterator[None]:
    """Keep the details of the block's failure from a user who may not read the workspace."""
    try:
        yield
    except Exception as exception:
        if call.workspace("call").allows(call.user, "read"):
            raise
        error = as_error(exception, "", call.user, is_logged=False)
        cause = _CAUSES.get(type(error), error.reason.lower().replace("_", " "))
        error.args = (f"the model failed: {cause}; those who may read its workspace are told more",)
        raise error from None


def _metadata(ports: Mapping[str, Port]) -> list[pb.ModelMetadataResponse.TensorMetadata]:
    return [
        pb.ModelMetadataResponse.TensorMetadata(
            name=name,
            datatype="" if dtype is None else messages.DATATYPE_OF[dtype],
            shape=[-1] if shape is None else shape,
        )
        for name, (dtype, shape) in ports.items()
    ]
