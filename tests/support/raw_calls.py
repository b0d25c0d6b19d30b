"""Calls of any RPC with any bytes, past the checks that the SDK makes before it sends."""

import importlib
import pkgutil

import grpc
import numpy as np
from google.protobuf.message_factory import GetMessageClass

import outboard_protocol.v1
from outboard_protocol import wire
from outboard_protocol.errors import BY_REASON, Error
from outboard_protocol.v1 import service_pb2 as pb

METHODS = {
    method.name: method
    for module in pkgutil.iter_modules(outboard_protocol.v1.__path__, "outboard_protocol.v1.")
    if module.name.endswith("_pb2")
    for service in importlib.import_module(module.name).DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class UntypedError(Exception):
    """A failure that names none of the protocol's reasons."""


class RawCalls:
    def __init__(self, channel, token, workspace, timeout):
        self.metadata = {"authorization": f"Bearer {token}", wire.WORKSPACE_KEY: workspace}
        self._channel = channel
        self._timeout = timeout

    def call(self, name, *requests, metadata=None):
        """Send messages or bytes, and give all the responses. A failed step raises, too."""
        method = METHODS[name]
        send = self._channel.stream_stream(
            f"/{method.containing_service.full_name}/{name}",
            response_deserializer=GetMessageClass(method.output_type).FromString,
        )
        data = [r if isinstance(r, bytes) else r.SerializeToString() for r in requests]
        fields = list((self.metadata | (metadata or {})).items())
        try:
            responses = list(send(iter(data), self._timeout, fields))
        except grpc.RpcError as error:
            if reason := dict(error.trailing_metadata() or ()).get(wire.REASON_KEY):
                raise BY_REASON[reason](error.details()) from None
            raise UntypedError(f"{error.code().name}: {error.details()}") from None
        for response in responses:
            if isinstance(response, pb.RunResponse) and response.HasField("failure"):
                raise _as_error(response.failure)
        return responses


def graph_upload(serialized, constants, inputs=()):
    return pb.GraphUpload(
        graph_bytes=len(serialized),
        constants=map(wire.encode_spec, constants),
        inputs=map(wire.encode_spec, inputs),
        data=serialized + _joined(constants),
    )


def run_request(handle, feeds, **fields):
    step = pb.RunRequest.Step(handle=handle, feeds=map(wire.encode_spec, feeds), **fields)
    return pb.RunRequest(step=step, data=_joined(feeds))


def _joined(arrays):
    return b"".join(np.asarray(array).tobytes() for array in arrays)


def _as_error(failure) -> Error:
    return BY_REASON[pb.Reason.Name(failure.reason).removeprefix("REASON_")](failure.message)
