from outboard_protocol.v1 import graph_pb2 as _graph_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SavedFunction(_message.Message):
    __slots__ = ("name", "interface", "graph_bytes", "constants", "data", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INTERFACE_FIELD_NUMBER: _ClassVar[int]
    GRAPH_BYTES_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    interface: Interface
    graph_bytes: int
    constants: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
    data: bytes
    version: bytes
    def __init__(self, name: _Optional[str] = ..., interface: _Optional[_Union[Interface, _Mapping]] = ..., graph_bytes: _Optional[int] = ..., constants: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ..., data: _Optional[bytes] = ..., version: _Optional[bytes] = ...) -> None: ...

class Interface(_message.Message):
    __slots__ = ("arguments", "results", "needs_exact_shapes", "timeout")
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    NEEDS_EXACT_SHAPES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    arguments: Tree
    results: Tree
    needs_exact_shapes: bool
    timeout: float
    def __init__(self, arguments: _Optional[_Union[Tree, _Mapping]] = ..., results: _Optional[_Union[Tree, _Mapping]] = ..., needs_exact_shapes: bool = ..., timeout: _Optional[float] = ...) -> None: ...

class Tree(_message.Message):
    __slots__ = ("tensor", "weak_float", "fixed", "tuple", "list", "dict")
    class Items(_message.Message):
        __slots__ = ("items", "names")
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        NAMES_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[Tree]
        names: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, items: _Optional[_Iterable[_Union[Tree, _Mapping]]] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    WEAK_FLOAT_FIELD_NUMBER: _ClassVar[int]
    FIXED_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    DICT_FIELD_NUMBER: _ClassVar[int]
    tensor: _graph_pb2.TensorSpec
    weak_float: bool
    fixed: str
    tuple: Tree.Items
    list: Tree.Items
    dict: Tree.Items
    def __init__(self, tensor: _Optional[_Union[_graph_pb2.TensorSpec, _Mapping]] = ..., weak_float: bool = ..., fixed: _Optional[str] = ..., tuple: _Optional[_Union[Tree.Items, _Mapping]] = ..., list: _Optional[_Union[Tree.Items, _Mapping]] = ..., dict: _Optional[_Union[Tree.Items, _Mapping]] = ...) -> None: ...

class FunctionName(_message.Message):
    __slots__ = ("name", "known_version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KNOWN_VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    known_version: bytes
    def __init__(self, name: _Optional[str] = ..., known_version: _Optional[bytes] = ...) -> None: ...

class SaveFunctionResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListFunctionsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListFunctionsResponse(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class DeleteFunctionResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
