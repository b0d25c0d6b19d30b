from outboard_protocol.v1 import functions_pb2 as _functions_pb2
from outboard_protocol.v1 import graph_pb2 as _graph_pb2
from outboard_protocol.v1 import service_pb2 as _service_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StartJobRequest(_message.Message):
    __slots__ = ("id", "function", "steps", "every", "results", "graph_bytes", "constants", "feeds", "held_inputs", "owner", "timeout", "data", "name", "arguments", "evaluation", "goal")
    class HeldInputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: _service_pb2.HeldTensor
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[_service_pb2.HeldTensor, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    EVERY_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_BYTES_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_FIELD_NUMBER: _ClassVar[int]
    FEEDS_FIELD_NUMBER: _ClassVar[int]
    HELD_INPUTS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    id: str
    function: str
    steps: int
    every: int
    results: _functions_pb2.Tree
    graph_bytes: int
    constants: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
    feeds: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
    held_inputs: _containers.MessageMap[int, _service_pb2.HeldTensor]
    owner: str
    timeout: float
    data: bytes
    name: str
    arguments: _functions_pb2.Tree
    evaluation: Evaluation
    goal: Goal
    def __init__(self, id: _Optional[str] = ..., function: _Optional[str] = ..., steps: _Optional[int] = ..., every: _Optional[int] = ..., results: _Optional[_Union[_functions_pb2.Tree, _Mapping]] = ..., graph_bytes: _Optional[int] = ..., constants: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ..., feeds: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ..., held_inputs: _Optional[_Mapping[int, _service_pb2.HeldTensor]] = ..., owner: _Optional[str] = ..., timeout: _Optional[float] = ..., data: _Optional[bytes] = ..., name: _Optional[str] = ..., arguments: _Optional[_Union[_functions_pb2.Tree, _Mapping]] = ..., evaluation: _Optional[_Union[Evaluation, _Mapping]] = ..., goal: _Optional[_Union[Goal, _Mapping]] = ...) -> None: ...

class Evaluation(_message.Message):
    __slots__ = ("every", "results", "graph_bytes", "constants", "feeds", "held_inputs", "timeout")
    class HeldInputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: _service_pb2.HeldTensor
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[_service_pb2.HeldTensor, _Mapping]] = ...) -> None: ...
    EVERY_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_BYTES_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_FIELD_NUMBER: _ClassVar[int]
    FEEDS_FIELD_NUMBER: _ClassVar[int]
    HELD_INPUTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    every: int
    results: _functions_pb2.Tree
    graph_bytes: int
    constants: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
    feeds: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
    held_inputs: _containers.MessageMap[int, _service_pb2.HeldTensor]
    timeout: float
    def __init__(self, every: _Optional[int] = ..., results: _Optional[_Union[_functions_pb2.Tree, _Mapping]] = ..., graph_bytes: _Optional[int] = ..., constants: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ..., feeds: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ..., held_inputs: _Optional[_Mapping[int, _service_pb2.HeldTensor]] = ..., timeout: _Optional[float] = ...) -> None: ...

class Goal(_message.Message):
    __slots__ = ("output", "is_highest_best", "patience")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    IS_HIGHEST_BEST_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_FIELD_NUMBER: _ClassVar[int]
    output: int
    is_highest_best: bool
    patience: int
    def __init__(self, output: _Optional[int] = ..., is_highest_best: bool = ..., patience: _Optional[int] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("id", "function", "user", "status", "steps", "steps_done", "failure", "started_at", "waiting", "name", "arguments", "best", "stopped_early", "is_evaluation_due", "last_entry_at", "can_resume", "warning")
    class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATUS_UNSPECIFIED: _ClassVar[Job.Status]
        STATUS_RUNNING: _ClassVar[Job.Status]
        STATUS_DONE: _ClassVar[Job.Status]
        STATUS_FAILED: _ClassVar[Job.Status]
        STATUS_CANCELLED: _ClassVar[Job.Status]
    STATUS_UNSPECIFIED: Job.Status
    STATUS_RUNNING: Job.Status
    STATUS_DONE: Job.Status
    STATUS_FAILED: Job.Status
    STATUS_CANCELLED: Job.Status
    class Best(_message.Message):
        __slots__ = ("step", "value", "checkpoint")
        STEP_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
        step: int
        value: float
        checkpoint: str
        def __init__(self, step: _Optional[int] = ..., value: _Optional[float] = ..., checkpoint: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STEPS_DONE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    BEST_FIELD_NUMBER: _ClassVar[int]
    STOPPED_EARLY_FIELD_NUMBER: _ClassVar[int]
    IS_EVALUATION_DUE_FIELD_NUMBER: _ClassVar[int]
    LAST_ENTRY_AT_FIELD_NUMBER: _ClassVar[int]
    CAN_RESUME_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    id: str
    function: str
    user: str
    status: Job.Status
    steps: int
    steps_done: int
    failure: _service_pb2.RunResponse.Failure
    started_at: float
    waiting: str
    name: str
    arguments: _functions_pb2.Tree
    best: Job.Best
    stopped_early: bool
    is_evaluation_due: bool
    last_entry_at: int
    can_resume: bool
    warning: str
    def __init__(self, id: _Optional[str] = ..., function: _Optional[str] = ..., user: _Optional[str] = ..., status: _Optional[_Union[Job.Status, str]] = ..., steps: _Optional[int] = ..., steps_done: _Optional[int] = ..., failure: _Optional[_Union[_service_pb2.RunResponse.Failure, _Mapping]] = ..., started_at: _Optional[float] = ..., waiting: _Optional[str] = ..., name: _Optional[str] = ..., arguments: _Optional[_Union[_functions_pb2.Tree, _Mapping]] = ..., best: _Optional[_Union[Job.Best, _Mapping]] = ..., stopped_early: bool = ..., is_evaluation_due: bool = ..., last_entry_at: _Optional[int] = ..., can_resume: bool = ..., warning: _Optional[str] = ...) -> None: ...

class JobId(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class GetJobRequest(_message.Message):
    __slots__ = ("id", "wait")
    ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    id: str
    wait: float
    def __init__(self, id: _Optional[str] = ..., wait: _Optional[float] = ...) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListJobsResponse(_message.Message):
    __slots__ = ("jobs",)
    JOBS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[Job]
    def __init__(self, jobs: _Optional[_Iterable[_Union[Job, _Mapping]]] = ...) -> None: ...

class FetchJobResultsRequest(_message.Message):
    __slots__ = ("id", "since")
    ID_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    id: str
    since: int
    def __init__(self, id: _Optional[str] = ..., since: _Optional[int] = ...) -> None: ...

class JobResults(_message.Message):
    __slots__ = ("results", "nbytes", "data", "evaluations", "every", "job")
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    EVALUATIONS_FIELD_NUMBER: _ClassVar[int]
    EVERY_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    results: _functions_pb2.Tree
    nbytes: int
    data: bytes
    evaluations: _functions_pb2.Tree
    every: int
    job: Job
    def __init__(self, results: _Optional[_Union[_functions_pb2.Tree, _Mapping]] = ..., nbytes: _Optional[int] = ..., data: _Optional[bytes] = ..., evaluations: _Optional[_Union[_functions_pb2.Tree, _Mapping]] = ..., every: _Optional[int] = ..., job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class StepOutputs(_message.Message):
    __slots__ = ("outputs", "step", "time", "is_evaluation", "previous_at")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    IS_EVALUATION_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_AT_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[_graph_pb2.TensorSpec]
    step: int
    time: float
    is_evaluation: bool
    previous_at: int
    def __init__(self, outputs: _Optional[_Iterable[_Union[_graph_pb2.TensorSpec, _Mapping]]] = ..., step: _Optional[int] = ..., time: _Optional[float] = ..., is_evaluation: bool = ..., previous_at: _Optional[int] = ...) -> None: ...

class DeleteJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...
