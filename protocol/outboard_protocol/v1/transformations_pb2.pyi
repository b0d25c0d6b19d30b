from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Transformation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TRANSFORMATION_UNSPECIFIED: _ClassVar[Transformation]
    TRANSFORMATION_FUSE_CONV_BN: _ClassVar[Transformation]
    TRANSFORMATION_ADD_NNPACK: _ClassVar[Transformation]
    TRANSFORMATION_FUSE_NNPACK_CONV_RELU: _ClassVar[Transformation]
TRANSFORMATION_UNSPECIFIED: Transformation
TRANSFORMATION_FUSE_CONV_BN: Transformation
TRANSFORMATION_ADD_NNPACK: Transformation
TRANSFORMATION_FUSE_NNPACK_CONV_RELU: Transformation

class TransformRequest(_message.Message):
    __slots__ = ("transformation", "net_bytes", "data")
    TRANSFORMATION_FIELD_NUMBER: _ClassVar[int]
    NET_BYTES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    transformation: Transformation
    net_bytes: int
    data: bytes
    def __init__(self, transformation: _Optional[_Union[Transformation, str]] = ..., net_bytes: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class TransformResponse(_message.Message):
    __slots__ = ("net_bytes", "data")
    NET_BYTES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    net_bytes: int
    data: bytes
    def __init__(self, net_bytes: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...
