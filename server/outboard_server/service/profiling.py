"""Takes a step that asks for a profile."""

import numpy as np

from outboard_protocol.errors import InvalidArgumentError
from outboard_protocol.v1.service_pb2 import RunRequest
from outboard_server.execution.outputs import Outputs
from outboard_server.execution.profiling.recorder import Recorder, current_recorder
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.state.runtime import Runtime
from outboard_server.state.steps import Result, Step
from outboard_server.state.transaction import Options
from outboard_server.state.workspace import Workspace


async def profiled(
    runtime: Runtime, workspace: Workspace, header: RunRequest.Step, feeds: list[np.ndarray]
) -> Result:
    """Do a dry run. Return its outputs followed by the profile, and the workspace's revision id."""
    if header.HasField("hold_outputs") or header.repeats:
        raise InvalidArgumentError("a step with a profile can have no hold_outputs and no repeats")
    request, charge = header.profile, current_caller.get().charge(0)
    recorder = Recorder(request.by_operator, lambda size: charge.resize(size, "the profile"))
    options = Options(header.owner, dry=True, hold=_drop if request.drop_outputs else None)
    token = current_recorder.set(recorder)
    try:
        outputs, revision_id = await Step(runtime, workspace, header, feeds, options).take()
    finally:
        current_recorder.reset(token)
    record = np.frombuffer(recorder.finish().SerializeToString(), np.uint8)
    return Outputs([*outputs.tensors, record], []), revision_id


def _drop(*_: object) -> None:
    """Keep none of the outputs that a step would hold."""
