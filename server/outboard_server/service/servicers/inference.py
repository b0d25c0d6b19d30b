"""The RPCs of protos/outboard/kserve/inference.proto."""

import contextlib
import functools
import importlib.metadata
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import grpc
import numpy as np

from outboard_protocol import errors
from outboard_protocol.errors import ModelNotFoundError, StaleGraphError, quoted
from outboard_protocol.kserve import inference_pb2 as pb
from outboard_server.compiler.graph.module import Module
from outboard_server.compiler.onnx.model import Model
from outboard_server.execution.quotas.accounts import MAX_OPEN_CALLS
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.service.admission import Authenticator
from outboard_server.service.call import Call
from outboard_server.service.failures import as_error
from outboard_server.service.inference import discretion, messages
from outboard_server.service.inference.draining import Drain
from outboard_server.service.inference.servables import Servable
from outboard_server.service.inference.signatures import Port
from outboard_server.service.monitoring.metrics import INFERENCE_SECONDS
from outboard_server.service.servicer import Implementation, Servicer
from outboard_server.state.runtime import Runtime
from outboard_server.state.workspace import Workspace

_Result = TypeVar("_Result")

_VERSION = importlib.metadata.version("outboard")
_SMALL_BYTES = 64 << 10  # A message of this size takes less time than a handover to a thread.
# A request that names the version of a module's last answer needs no check before it runs.
_last_versions = weakref.WeakKeyDictionary[Module, str]()


class Inference(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    admits_applications = True

    def __init__(self, runtime: Runtime, authenticator: Authenticator) -> None:
        super().__init__(runtime, authenticator)
        self.drain = Drain()

    async def answer(self, implementation: Implementation, request: Any, call: Call) -> Any:
        async with self.drain.admitting():
            account = call.principal.account
            if account.open_calls >= MAX_OPEN_CALLS:  # This status tells a client to try again.
                raise errors.QuotaError(
                    f"{call.user} has {MAX_OPEN_CALLS:,} calls open already; try again later"
                )
            return await super().answer(implementation, request, call)

    def handler(self, method: Any) -> grpc.RpcMethodHandler:
        if method.name in ("ServerLive", "ServerReady"):  # Probes have no token.
            return grpc.stream_unary_rpc_method_handler(getattr(self, method.name))
        if method.name == "ModelInfer":  # As a stream, it is paid for until its answer is sent.
            return grpc.stream_stream_rpc_method_handler(self.guarded(method, reads_request=False))
        return super().handler(method)

    async def ServerLive(self, *_: object) -> bytes:
        return pb.ServerLiveResponse(live=True).SerializeToString()

    async def ServerReady(self, *_: object) -> bytes:
        is_ready = self.authenticator.admits_users and not self.drain.has_begun
        return pb.ServerReadyResponse(ready=is_ready).SerializeToString()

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
        plain = wanted and servable.known_signature() and servable.known_module(())
        if wanted and not (plain and _last_versions.get(plain) == wanted):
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
            _discreet(call, lambda e: discretion.message_for_run(e, servable, module, inputs)),
            self.runtime.activities.tracking(call.user, workspace.path, interrupt),
        ):
            answer = await self.runtime.batcher.call(workspace, module, list(inputs.values()))
        arrays = cast(list[np.ndarray], answer.outputs.tensors)
        outputs = {**dict(zip(signature.computed, arrays, strict=True)), **signature.constants}
        version = _last_versions[module] = servable.version(answer.serials)
        return _required(wanted, version), {name: outputs[name] for name in selected}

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
def _discreet(
    call: Call, message_for: Callable[[errors.Error], str] = discretion.message_for
) -> Iterator[None]:
    """Keep the details of the block's failure from a user who may not read the workspace."""
    try:
        yield
    except Exception as exception:
        may_read = call.workspace("call").allows(call.user, "read")
        error = as_error(exception, "", call.user, is_logged=False)
        # This is about another workspace. NOT_FOUND would say that there is no such model.
        if isinstance(error, errors.WorkspaceNotFoundError):
            error = errors.PermissionDeniedError(str(error))
        if not may_read:
            error.args = (message_for(error),)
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
