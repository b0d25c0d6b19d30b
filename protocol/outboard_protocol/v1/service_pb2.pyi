from outboard_protocol.v1 import graph_pb2 as _graph_pb2
from outboard_protocol.v1 import profile_pb2 as _profile_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REASON_UNSPECIFIED: _ClassVar[Reason]
    REASON_INTERNAL: _ClassVar[Reason]
    REASON_INVALID_ARGUMENT: _ClassVar[Reason]
    REASON_INVALID_GRAPH: _ClassVar[Reason]
    REASON_SHAPE: _ClassVar[Reason]
    REASON_DTYPE: _ClassVar[Reason]
    REASON_INDEX_OUT_OF_RANGE: _ClassVar[Reason]
    REASON_LIMIT_EXCEEDED: _ClassVar[Reason]
    REASON_OUT_OF_MEMORY: _ClassVar[Reason]
    REASON_WORKSPACE_NOT_FOUND: _ClassVar[Reason]
    REASON_BLOB_NOT_FOUND: _ClassVar[Reason]
    REASON_GRAPH_NOT_FOUND: _ClassVar[Reason]
    REASON_STALE_GRAPH: _ClassVar[Reason]
    REASON_DATA_DEPENDENT: _ClassVar[Reason]
    REASON_CANCELLED: _ClassVar[Reason]
    REASON_DEADLINE_EXCEEDED: _ClassVar[Reason]
    REASON_PROTOCOL: _ClassVar[Reason]
    REASON_UNAUTHENTICATED: _ClassVar[Reason]
    REASON_UNAVAILABLE: _ClassVar[Reason]
    REASON_DEVICE: _ClassVar[Reason]
    REASON_TENSOR_NOT_FOUND: _ClassVar[Reason]
    REASON_FUNCTION_NOT_FOUND: _ClassVar[Reason]
    REASON_CHECK_FAILED: _ClassVar[Reason]
    REASON_PERMISSION_DENIED: _ClassVar[Reason]
    REASON_QUOTA_EXCEEDED: _ClassVar[Reason]
    REASON_ROLLED_BACK: _ClassVar[Reason]
    REASON_RESULT_LOST: _ClassVar[Reason]
    REASON_STORAGE: _ClassVar[Reason]
    REASON_CHECKPOINT_NOT_FOUND: _ClassVar[Reason]
    REASON_JOB_NOT_FOUND: _ClassVar[Reason]
    REASON_MODEL_NOT_FOUND: _ClassVar[Reason]
REASON_UNSPECIFIED: Reason
REASON_INTERNAL: Reason
REASON_INVALID_ARGUMENT: Reason
REASON_INVALID_GRAPH: Reason
REASON_SHAPE: Reason
REASON_DTYPE: Reason
REASON_INDEX_OUT_OF_RANGE: Reason
REASON_LIMIT_EXCEEDED: Reason
REASON_OUT_OF_MEMORY: Reason
REASON_WORKSPACE_NOT_FOUND: Reason
REASON_BLOB_NOT_FOUND: Reason
REASON_GRAPH_NOT_FOUND: Reason
REASON_STALE_GRAPH: Reason
REASON_DATA_DEPENDENT: Reason
REASON_CANCELLED: Reason
REASON_DEADLINE_EXCEEDED: Reason
REASON_PROTOCOL: Reason
REASON_UNAUTHENTICATED: Reason
REASON_UNAVAILABLE: Reason
REASON_DEVICE: Reason
REASON_TENSOR_NOT_FOUND: Reason
REASON_FUNCTION_NOT_FOUND: Reason
REASON_CHECK_FAILED: Reason
REASON_PERMISSION_DENIED: Reason
REASON_QUOTA_EXCEEDED: Reason
REASON_ROLLED_BACK: Reason
REASON_RESULT_LOST: Reason
REASON_STORAGE: Reason
REASON_CHECKPOINT_NOT_FOUND: Reason
REASON_JOB_NOT_FOUND: Reason
REASON_MODEL_NOT_FOUND: Reason

class GetServerInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ServerInfo(_message.Message):
    __slots__ = ("protocol", "version", "device", "device_description", "devices")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    device: str
    device_description: str
    devices: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., device: _Optional[str] = ..., device_description: _Optional[str] = ..., devices: _Optional[_Iterable[str]] = ...) -> None: ...

class ListOperatorsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListOperatorsResponse(_message.Message):
    __slots__ = ("operators",)
    class Operator(_message.Message):
        __slots__ = ("domain", "name", "signature", "documentation")
        DOMAIN_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        SIGNATURE_FIELD_NUMBER: _ClassVar[int]
        DOCUMENTATION_FIELD_NUMBER: _ClassVar[int]
        domain: str
        name: str
        signature: str
        documentation: str
        def __init__(self, domain: _Optional[str] = ..., name: _Optional[str] = ..., signature: _Optional[str] = ..., documentation: _Optional[str] = ...) -> None: ...
    OPERATORS_FIELD_NUMBER: _ClassVar[int]
    operators: _containers.RepeatedCompositeFieldContainer[ListOperatorsResponse.Operator]
    def __init__(self, operators: _Optional[_Iterable[_Union[ListOperatorsResponse.Operator, _Mapping]]] = ...) -> None: ...

class FeedRequest(_message.Message):
    __slots__ = ("name", "spec", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    spec: _graph_pb2.TensorSpec
    data: bytes
    def __init__(self, name: _Optional[str] = ..., spec: _Optional[_Union[_graph_pb2.TensorSpec, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class FeedResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("spec", "data")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    spec: _graph_pb2.TensorSpec
    data: bytes
    def __init__(self, spec: _Optional[_Union[_graph_pb2.TensorSpec, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class ListBlobsRequest(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class ListBlobsResponse(_message.Message):
    __slots__ = ("blobs",)
    class BlobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _graph_pb2.TensorSpec
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_graph_pb2.TensorSpec, _Mapping]] = ...) -> None: ...
    BLOBS_FIELD_NUMBER: _ClassVar[int]
    blobs: _containers.MessageMap[str, _graph_pb2.TensorSpec]
    def __init__(self, blobs: _Optional[_Mapping[str, _graph_pb2.TensorSpec]] = ...) -> None: ...

class DeleteBlobRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DeleteBlobResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GraphUpload(_message.Message):
    __slots__ = ("graph_bytes", "constants", "inputs", "data")
    GRAPH_BYTES_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    graph_bytes: int
    constants: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
    inputs: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
    data: bytes
    def __init__(self, graph_bytes: _Optional[int] = ..., constants: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ..., inputs: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class RegisterGraphResponse(_message.Message):
    __slots__ = ("handle",)
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    handle: str
    def __init__(self, handle: _Optional[str] = ...) -> None: ...

class DescribeGraphResponse(_message.Message):
    __slots__ = ("outputs",)
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
    def __init__(self, outputs: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("step", "cancel", "data", "more")
    class Step(_message.Message):
        __slots__ = ("handle", "feeds", "timeout", "after_success", "owner", "repeats", "dry_run", "held_inputs", "hold_outputs", "released", "call", "seen", "profile", "carried", "fetched")
        class HeldInputsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: int
            value: HeldTensor
            def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[HeldTensor, _Mapping]] = ...) -> None: ...
        HANDLE_FIELD_NUMBER: _ClassVar[int]
        FEEDS_FIELD_NUMBER: _ClassVar[int]
        TIMEOUT_FIELD_NUMBER: _ClassVar[int]
        AFTER_SUCCESS_FIELD_NUMBER: _ClassVar[int]
        OWNER_FIELD_NUMBER: _ClassVar[int]
        REPEATS_FIELD_NUMBER: _ClassVar[int]
        DRY_RUN_FIELD_NUMBER: _ClassVar[int]
        HELD_INPUTS_FIELD_NUMBER: _ClassVar[int]
        HOLD_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
        RELEASED_FIELD_NUMBER: _ClassVar[int]
        CALL_FIELD_NUMBER: _ClassVar[int]
        SEEN_FIELD_NUMBER: _ClassVar[int]
        PROFILE_FIELD_NUMBER: _ClassVar[int]
        CARRIED_FIELD_NUMBER: _ClassVar[int]
        FETCHED_FIELD_NUMBER: _ClassVar[int]
        handle: str
        feeds: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
        timeout: float
        after_success: bool
        owner: str
        repeats: int
        dry_run: bool
        held_inputs: _containers.MessageMap[int, HeldTensor]
        hold_outputs: HeldTensor
        released: _containers.RepeatedScalarFieldContainer[int]
        call: CallId
        seen: str
        profile: _profile_pb2.ProfileRequest
        carried: int
        fetched: int
        def __init__(self, handle: _Optional[str] = ..., feeds: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ..., timeout: _Optional[float] = ..., after_success: bool = ..., owner: _Optional[str] = ..., repeats: _Optional[int] = ..., dry_run: bool = ..., held_inputs: _Optional[_Mapping[int, HeldTensor]] = ..., hold_outputs: _Optional[_Union[HeldTensor, _Mapping]] = ..., released: _Optional[_Iterable[int]] = ..., call: _Optional[_Union[CallId, _Mapping]] = ..., seen: _Optional[str] = ..., profile: _Optional[_Union[_profile_pb2.ProfileRequest, _Mapping]] = ..., carried: _Optional[int] = ..., fetched: _Optional[int] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    step: RunRequest.Step
    cancel: bool
    data: bytes
    more: _containers.RepeatedCompositeFieldContainer[RunRequest.Step]
    def __init__(self, step: _Optional[_Union[RunRequest.Step, _Mapping]] = ..., cancel: bool = ..., data: _Optional[bytes] = ..., more: _Optional[_Iterable[_Union[RunRequest.Step, _Mapping]]] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("outputs", "failure", "data", "seen", "more", "committed")
    class Failure(_message.Message):
        __slots__ = ("reason", "message")
        REASON_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        reason: Reason
        message: str
        def __init__(self, reason: _Optional[_Union[Reason, str]] = ..., message: _Optional[str] = ...) -> None: ...
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
    failure: RunResponse.Failure
    data: bytes
    seen: str
    more: _containers.RepeatedCompositeFieldContainer[RunResponse]
    committed: bool
    def __init__(self, outputs: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ..., failure: _Optional[_Union[RunResponse.Failure, _Mapping]] = ..., data: _Optional[bytes] = ..., seen: _Optional[str] = ..., more: _Optional[_Iterable[_Union[RunResponse, _Mapping]]] = ..., committed: bool = ...) -> None: ...

class HeldTensor(_message.Message):
    __slots__ = ("session", "number")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    session: str
    number: int
    def __init__(self, session: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class HoldRequest(_message.Message):
    __slots__ = ("session", "released", "end")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    session: str
    released: _containers.RepeatedScalarFieldContainer[int]
    end: bool
    def __init__(self, session: _Optional[str] = ..., released: _Optional[_Iterable[int]] = ..., end: bool = ...) -> None: ...

class HoldResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CallId(_message.Message):
    __slots__ = ("lane", "number", "acknowledged")
    LANE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    lane: str
    number: int
    acknowledged: int
    def __init__(self, lane: _Optional[str] = ..., number: _Optional[int] = ..., acknowledged: _Optional[int] = ...) -> None: ...
