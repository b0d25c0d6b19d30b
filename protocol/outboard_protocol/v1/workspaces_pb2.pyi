from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Access(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACCESS_NONE: _ClassVar[Access]
    ACCESS_READ: _ClassVar[Access]
    ACCESS_WRITE: _ClassVar[Access]
    ACCESS_CALL: _ClassVar[Access]
ACCESS_NONE: Access
ACCESS_READ: Access
ACCESS_WRITE: Access
ACCESS_CALL: Access

class GetUserRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class User(_message.Message):
    __slots__ = ("name", "is_admin")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IS_ADMIN_FIELD_NUMBER: _ClassVar[int]
    name: str
    is_admin: bool
    def __init__(self, name: _Optional[str] = ..., is_admin: bool = ...) -> None: ...

class OpenWorkspaceRequest(_message.Message):
    __slots__ = ("device", "private_to")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_TO_FIELD_NUMBER: _ClassVar[int]
    device: str
    private_to: str
    def __init__(self, device: _Optional[str] = ..., private_to: _Optional[str] = ...) -> None: ...

class OpenWorkspaceResponse(_message.Message):
    __slots__ = ("device", "missing_device")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MISSING_DEVICE_FIELD_NUMBER: _ClassVar[int]
    device: str
    missing_device: str
    def __init__(self, device: _Optional[str] = ..., missing_device: _Optional[str] = ...) -> None: ...

class DescribeWorkspaceRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkspaceInfo(_message.Message):
    __slots__ = ("device", "grants")
    class GrantsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Access
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Access, str]] = ...) -> None: ...
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    device: str
    grants: _containers.ScalarMap[str, Access]
    def __init__(self, device: _Optional[str] = ..., grants: _Optional[_Mapping[str, Access]] = ...) -> None: ...

class ListWorkspacesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListWorkspacesResponse(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class DeleteWorkspaceRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DeleteWorkspaceResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ShareRequest(_message.Message):
    __slots__ = ("user", "access")
    USER_FIELD_NUMBER: _ClassVar[int]
    ACCESS_FIELD_NUMBER: _ClassVar[int]
    user: str
    access: Access
    def __init__(self, user: _Optional[str] = ..., access: _Optional[_Union[Access, str]] = ...) -> None: ...

class ShareResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ForkRequest(_message.Message):
    __slots__ = ("name", "device", "checkpoint")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    name: str
    device: str
    checkpoint: str
    def __init__(self, name: _Optional[str] = ..., device: _Optional[str] = ..., checkpoint: _Optional[str] = ...) -> None: ...

class ForkResponse(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class MoveRequest(_message.Message):
    __slots__ = ("device",)
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    device: str
    def __init__(self, device: _Optional[str] = ...) -> None: ...

class MoveResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
