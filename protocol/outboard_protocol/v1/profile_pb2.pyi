from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProfileRequest(_message.Message):
    __slots__ = ("by_operator", "drop_outputs")
    BY_OPERATOR_FIELD_NUMBER: _ClassVar[int]
    DROP_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    by_operator: bool
    drop_outputs: bool
    def __init__(self, by_operator: bool = ..., drop_outputs: bool = ...) -> None: ...

class StepProfile(_message.Message):
    __slots__ = ("device", "totals", "stretches", "peak_bytes", "host_gather_bytes", "operators", "spans", "kernels", "is_cut_short")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PHASE_UNSPECIFIED: _ClassVar[StepProfile.Phase]
        PHASE_QUEUE: _ClassVar[StepProfile.Phase]
        PHASE_HOST: _ClassVar[StepProfile.Phase]
        PHASE_LOWERING: _ClassVar[StepProfile.Phase]
        PHASE_COMPILING: _ClassVar[StepProfile.Phase]
        PHASE_DEVICE: _ClassVar[StepProfile.Phase]
        PHASE_PROFILING: _ClassVar[StepProfile.Phase]
    PHASE_UNSPECIFIED: StepProfile.Phase
    PHASE_QUEUE: StepProfile.Phase
    PHASE_HOST: StepProfile.Phase
    PHASE_LOWERING: StepProfile.Phase
    PHASE_COMPILING: StepProfile.Phase
    PHASE_DEVICE: StepProfile.Phase
    PHASE_PROFILING: StepProfile.Phase
    class Total(_message.Message):
        __slots__ = ("phase", "seconds")
        PHASE_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        phase: StepProfile.Phase
        seconds: float
        def __init__(self, phase: _Optional[_Union[StepProfile.Phase, str]] = ..., seconds: _Optional[float] = ...) -> None: ...
    class Span(_message.Message):
        __slots__ = ("phase", "start", "end")
        PHASE_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        END_FIELD_NUMBER: _ClassVar[int]
        phase: StepProfile.Phase
        start: float
        end: float
        def __init__(self, phase: _Optional[_Union[StepProfile.Phase, str]] = ..., start: _Optional[float] = ..., end: _Optional[float] = ...) -> None: ...
    class Operator(_message.Message):
        __slots__ = ("name", "source", "seconds", "kernels", "fused", "written_bytes", "live_bytes")
        NAME_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        KERNELS_FIELD_NUMBER: _ClassVar[int]
        FUSED_FIELD_NUMBER: _ClassVar[int]
        WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
        LIVE_BYTES_FIELD_NUMBER: _ClassVar[int]
        name: str
        source: str
        seconds: float
        kernels: int
        fused: bool
        written_bytes: int
        live_bytes: int
        def __init__(self, name: _Optional[str] = ..., source: _Optional[str] = ..., seconds: _Optional[float] = ..., kernels: _Optional[int] = ..., fused: bool = ..., written_bytes: _Optional[int] = ..., live_bytes: _Optional[int] = ...) -> None: ...
    class Kernel(_message.Message):
        __slots__ = ("kind", "operators", "start", "end", "written_bytes", "live_bytes")
        KIND_FIELD_NUMBER: _ClassVar[int]
        OPERATORS_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        END_FIELD_NUMBER: _ClassVar[int]
        WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
        LIVE_BYTES_FIELD_NUMBER: _ClassVar[int]
        kind: str
        operators: _containers.RepeatedScalarFieldContainer[int]
        start: float
        end: float
        written_bytes: int
        live_bytes: int
        def __init__(self, kind: _Optional[str] = ..., operators: _Optional[_Iterable[int]] = ..., start: _Optional[float] = ..., end: _Optional[float] = ..., written_bytes: _Optional[int] = ..., live_bytes: _Optional[int] = ...) -> None: ...
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    STRETCHES_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_GATHER_BYTES_FIELD_NUMBER: _ClassVar[int]
    OPERATORS_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    IS_CUT_SHORT_FIELD_NUMBER: _ClassVar[int]
    device: str
    totals: _containers.RepeatedCompositeFieldContainer[StepProfile.Total]
    stretches: int
    peak_bytes: int
    host_gather_bytes: int
    operators: _containers.RepeatedCompositeFieldContainer[StepProfile.Operator]
    spans: _containers.RepeatedCompositeFieldContainer[StepProfile.Span]
    kernels: _containers.RepeatedCompositeFieldContainer[StepProfile.Kernel]
    is_cut_short: bool
    def __init__(self, device: _Optional[str] = ..., totals: _Optional[_Iterable[_Union[StepProfile.Total, _Mapping]]] = ..., stretches: _Optional[int] = ..., peak_bytes: _Optional[int] = ..., host_gather_bytes: _Optional[int] = ..., operators: _Optional[_Iterable[_Union[StepProfile.Operator, _Mapping]]] = ..., spans: _Optional[_Iterable[_Union[StepProfile.Span, _Mapping]]] = ..., kernels: _Optional[_Iterable[_Union[StepProfile.Kernel, _Mapping]]] = ..., is_cut_short: bool = ...) -> None: ...
