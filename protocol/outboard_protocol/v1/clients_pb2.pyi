from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Heartbeat(_message.Message):
    __slots__ = ("client", "reconnect", "leave")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    RECONNECT_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    client: str
    reconnect: float
    leave: bool
    def __init__(self, client: _Optional[str] = ..., reconnect: _Optional[float] = ..., leave: bool = ...) -> None: ...

class AttendResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SettleRequest(_message.Message):
    __slots__ = ("lane", "number", "age")
    LANE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    lane: str
    number: int
    age: float
    def __init__(self, lane: _Optional[str] = ..., number: _Optional[int] = ..., age: _Optional[float] = ...) -> None: ...

class Settlement(_message.Message):
    __slots__ = ("state", "number", "commits")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_UNSPECIFIED: _ClassVar[Settlement.State]
        STATE_FINAL: _ClassVar[Settlement.State]
        STATE_PENDING: _ClassVar[Settlement.State]
        STATE_UNKNOWN: _ClassVar[Settlement.State]
    STATE_UNSPECIFIED: Settlement.State
    STATE_FINAL: Settlement.State
    STATE_PENDING: Settlement.State
    STATE_UNKNOWN: Settlement.State
    STATE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    COMMITS_FIELD_NUMBER: _ClassVar[int]
    state: Settlement.State
    number: int
    commits: int
    def __init__(self, state: _Optional[_Union[Settlement.State, str]] = ..., number: _Optional[int] = ..., commits: _Optional[int] = ...) -> None: ...

class LeaveRequest(_message.Message):
    __slots__ = ("client",)
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    client: str
    def __init__(self, client: _Optional[str] = ...) -> None: ...

class LeaveResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
