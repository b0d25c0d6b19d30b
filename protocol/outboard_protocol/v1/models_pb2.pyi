from outboard_protocol.v1 import graph_pb2 as _graph_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ExternalRange(_message.Message):
    __slots__ = ("path", "offset", "length")
    PATH_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    path: str
    offset: int
    length: int
    def __init__(self, path: _Optional[str] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class ModelDescription(_message.Message):
    __slots__ = ("inputs", "outputs", "blobs", "parameters", "file_digest", "external_digest", "external", "optional_inputs", "training")
    class Port(_message.Message):
        __slots__ = ("name", "dtype", "has_shape", "shape")
        class Axis(_message.Message):
            __slots__ = ("length", "name")
            LENGTH_FIELD_NUMBER: _ClassVar[int]
            NAME_FIELD_NUMBER: _ClassVar[int]
            length: int
            name: str
            def __init__(self, length: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...
        NAME_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        HAS_SHAPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        name: str
        dtype: _graph_pb2.Dtype
        has_shape: bool
        shape: _containers.RepeatedCompositeFieldContainer[ModelDescription.Port.Axis]
        def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[_graph_pb2.Dtype, str]] = ..., has_shape: bool = ..., shape: _Optional[_Iterable[_Union[ModelDescription.Port.Axis, _Mapping]]] = ...) -> None: ...
    class OptionalInput(_message.Message):
        __slots__ = ("port", "value")
        PORT_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        port: ModelDescription.Port
        value: str
        def __init__(self, port: _Optional[_Union[ModelDescription.Port, _Mapping]] = ..., value: _Optional[str] = ...) -> None: ...
    class Training(_message.Message):
        __slots__ = ("statistics", "obstacle_to_training", "obstacle_to_inference")
        class Statistic(_message.Message):
            __slots__ = ("blob", "is_updated_by_default")
            BLOB_FIELD_NUMBER: _ClassVar[int]
            IS_UPDATED_BY_DEFAULT_FIELD_NUMBER: _ClassVar[int]
            blob: str
            is_updated_by_default: bool
            def __init__(self, blob: _Optional[str] = ..., is_updated_by_default: bool = ...) -> None: ...
        STATISTICS_FIELD_NUMBER: _ClassVar[int]
        OBSTACLE_TO_TRAINING_FIELD_NUMBER: _ClassVar[int]
        OBSTACLE_TO_INFERENCE_FIELD_NUMBER: _ClassVar[int]
        statistics: _containers.RepeatedCompositeFieldContainer[ModelDescription.Training.Statistic]
        obstacle_to_training: str
        obstacle_to_inference: str
        def __init__(self, statistics: _Optional[_Iterable[_Union[ModelDescription.Training.Statistic, _Mapping]]] = ..., obstacle_to_training: _Optional[str] = ..., obstacle_to_inference: _Optional[str] = ...) -> None: ...
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    BLOBS_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    FILE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_INPUTS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[ModelDescription.Port]
    outputs: _containers.RepeatedCompositeFieldContainer[ModelDescription.Port]
    blobs: _containers.RepeatedScalarFieldContainer[str]
    parameters: _containers.RepeatedScalarFieldContainer[str]
    file_digest: bytes
    external_digest: bytes
    external: _containers.RepeatedCompositeFieldContainer[ExternalRange]
    optional_inputs: _containers.RepeatedCompositeFieldContainer[ModelDescription.OptionalInput]
    training: ModelDescription.Training
    def __init__(self, inputs: _Optional[_Iterable[_Union[ModelDescription.Port, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[ModelDescription.Port, _Mapping]]] = ..., blobs: _Optional[_Iterable[str]] = ..., parameters: _Optional[_Iterable[str]] = ..., file_digest: _Optional[bytes] = ..., external_digest: _Optional[bytes] = ..., external: _Optional[_Iterable[_Union[ExternalRange, _Mapping]]] = ..., optional_inputs: _Optional[_Iterable[_Union[ModelDescription.OptionalInput, _Mapping]]] = ..., training: _Optional[_Union[ModelDescription.Training, _Mapping]] = ...) -> None: ...

class LoadModelRequest(_message.Message):
    __slots__ = ("name", "replace", "file_bytes", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    FILE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    replace: bool
    file_bytes: int
    data: bytes
    def __init__(self, name: _Optional[str] = ..., replace: bool = ..., file_bytes: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class LoadModelResponse(_message.Message):
    __slots__ = ("external",)
    EXTERNAL_FIELD_NUMBER: _ClassVar[int]
    external: _containers.RepeatedCompositeFieldContainer[ExternalRange]
    def __init__(self, external: _Optional[_Iterable[_Union[ExternalRange, _Mapping]]] = ...) -> None: ...

class GetModelRequest(_message.Message):
    __slots__ = ("name", "known_version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KNOWN_VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    known_version: bytes
    def __init__(self, name: _Optional[str] = ..., known_version: _Optional[bytes] = ...) -> None: ...

class GetModelResponse(_message.Message):
    __slots__ = ("description", "graph_bytes", "constants", "data", "version")
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    GRAPH_BYTES_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    description: ModelDescription
    graph_bytes: int
    constants: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
    data: bytes
    version: bytes
    def __init__(self, description: _Optional[_Union[ModelDescription, _Mapping]] = ..., graph_bytes: _Optional[int] = ..., constants: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ..., data: _Optional[bytes] = ..., version: _Optional[bytes] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class DeleteModelRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DeleteModelResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExportModelRequest(_message.Message):
    __slots__ = ("name", "external_path", "external_data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_PATH_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    external_path: str
    external_data: bool
    def __init__(self, name: _Optional[str] = ..., external_path: _Optional[str] = ..., external_data: bool = ...) -> None: ...

class ExportModelResponse(_message.Message):
    __slots__ = ("file_bytes", "external_bytes", "data")
    FILE_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    file_bytes: int
    external_bytes: int
    data: bytes
    def __init__(self, file_bytes: _Optional[int] = ..., external_bytes: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Blobs(_message.Message):
    __slots__ = ("names", "specs", "data")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    SPECS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    specs: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
    data: bytes
    def __init__(self, names: _Optional[_Iterable[str]] = ..., specs: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class FeedBlobsResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FetchBlobsRequest(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...
