"""Runs a step that asks for a profile."""

from collections.abc import Awaitable, Callable

import numpy as np

from outboard_protocol.errors import InvalidArgumentError
from outboard_protocol.v1.profile_pb2 import ProfileRequest
from outboard_server.execution.outputs import Outputs, Tensor
from outboard_server.execution.profiling.recorder import Recorder, current_recorder
from outboard_server.execution.scheduling.callers import current_caller
from outboard_server.state.transaction import Options


async def profiled(
    request: ProfileRequest,
    run: Callable[[Options], Awaitable[tuple[Outputs, str]]],
    options: Options,
) -> tuple[list[Tensor], str]:
    """A dry run, with its record as the last output. It also gives the workspace's mark."""
    if options.hold or options.repeats:
        raise InvalidArgumentError("a step with a profile can have no hold_outputs and no repeats")
    charge = current_caller.get().charge(0)
    recorder = Recorder(request.by_operator, lambda size: charge.resize(size, "the profile"))
    token = current_recorder.set(recorder)
    try:
        outputs, seen = await run(Options(options.owner, hold=request.drop_outputs, dry=True))
    finally:
        current_recorder.reset(token)
    record = np.frombuffer(recorder.finish().SerializeToString(), np.uint8)
    return [record] if request.drop_outputs else [*outputs.tensors, record], seen
