"""A graph on the server, and how to run it. Every step that the client makes is built here."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from outboard._src.transport import outcomes
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.session import Held
from outboard._src.transport.steps import StepFailure
from outboard_protocol import wire
from outboard_protocol.errors import Error, GraphNotFoundError, TensorNotFoundError
from outboard_protocol.graph import EncodedGraph
from outboard_protocol.v1.profile_pb2 import ProfileRequest
from outboard_protocol.v1.service_pb2 import RunRequest

# This bounds how often one step registers its graph again, and how often a call is traced again.
MAX_ATTEMPTS = 8
_MAX_HANDLES = 1024


class StepOptions(NamedTuple):
    """How a graph is run. service.proto describes these fields, in RunRequest.Step."""

    timeout: float | None = None  # in seconds: 0 for no limit, and None for the workspace's
    owner: str = ""  # of the random streams of seeded operators
    repeats: int = 0
    dry_run: bool = False
    profile: ProfileRequest | None = None
    carried: int = 0
    fetched: int = 0


DEFAULT_OPTIONS = StepOptions()


class RemoteGraph:
    """A graph that registers itself when it first runs, and again if the server has forgotten it.

    Objects with equal keys share one registration. So a caller that can name its graph may make an
    object for each run, and `encode` is called only when the server lacks the graph.
    """

    def __init__(
        self, workspace: RemoteWorkspace, encode: Callable[[], EncodedGraph], key: Hashable = None
    ) -> None:
        self._workspace = workspace
        self._encode = encode
        self._key = key
        self._handle = workspace.handles.get(key)

    def register(self) -> str:
        """Upload the graph now. The server checks it, as far as it can without the inputs."""
        self._handle = handle = self._workspace.register(self._encode())
        if self._key is not None:
            self._workspace.handles[self._key] = handle
            if len(self._workspace.handles) > _MAX_HANDLES:
                self._workspace.handles.popitem(last=False)
        return handle

    @outcomes.reporting
    def run(
        self,
        inputs: Sequence[np.ndarray | Held],
        options: StepOptions = DEFAULT_OPTIONS,
        hold: Sequence[Held] | None = None,
    ) -> list[Any]:
        """Run one step, exactly once, and return the outputs that it sends.

        With `hold`, from `Session.new_tensors`, the server keeps the outputs that are neither
        carried nor fetched under those handles, which get their specs.

        If this raises and the step took effect, the carried inputs have their new values and the
        handles are valid, though they may lack their specs. Otherwise nothing has changed.
        """
        attempts, may_reopen = itertools.count(1), hold is not None
        workspace, feeds = self._workspace, [x for x in inputs if not isinstance(x, Held)]
        while True:
            try:
                step = self.step(inputs, options)
                with nullcontext() if hold is None else workspace.session.holding(step, hold):
                    return self._send(step, feeds, hold or ())
            except Error as error:
                if may_reopen and isinstance(error, TensorNotFoundError):
                    # Only the session may be missing, as after its workspace was made anew.
                    may_reopen = False
                    workspace.session.reopen()
                elif next(attempts) >= MAX_ATTEMPTS or not self.recover(error):
                    raise

    def recover(self, error: Error) -> bool:
        """Return whether registering again mends a step's failure. If so, the next step does it."""
        is_forgotten = isinstance(error, GraphNotFoundError) and not outcomes.took_effect(error)
        if is_forgotten:
            self._handle = None
        return is_forgotten

    def step(self, inputs: Sequence[wire.HasSpec | Held], options: StepOptions) -> RunRequest.Step:
        """Return the header of a step. It still lacks a call id."""
        self._workspace.announce_call()
        step = RunRequest.Step(
            handle=self._handle or self.register(),
            feeds=[wire.encode_spec(x) for x in inputs if not isinstance(x, Held)],
            timeout=self._workspace.timeout if options.timeout is None else options.timeout,
            owner=options.owner,
            repeats=options.repeats,
            dry_run=options.dry_run,
            profile=options.profile,
            carried=options.carried,
            fetched=options.fetched,
        )
        if len(step.feeds) < len(inputs):
            names = tuple([x.name if isinstance(x, Held) else None for x in inputs])
            step.MergeFrom(_with_held_inputs(names))
        return step

    def _send(
        self, step: RunRequest.Step, feeds: Sequence[np.ndarray], hold: Sequence[Held]
    ) -> list[Any]:
        workspace, connection = self._workspace, self._workspace.connection

        def attempt() -> list[Any]:
            with connection.step_streams.lease(workspace.name) as stream:
                stream.send(step, feeds)
                return stream.receive(len(hold))

        with outcomes.PendingChange(connection.changes, 1 + step.repeats) as change:
            step.call.CopyFrom(change.sequence.next_call())
            try:
                outputs = connection.channel.retrying(attempt)
            except StepFailure as failure:
                error = failure.error
                # A failed step has changed nothing, with two exceptions: its earlier repeats stay,
                # and so does its first copy if closing the client had the second one refused.
                if step.repeats or connection.channel.is_closing:
                    change.report(error)
            else:
                for handle, spec in zip(hold, outputs, strict=False):
                    handle.spec = spec
                return outputs[len(hold) :]
        try:
            # Raised within the block above, the error would be settled by another round trip.
            raise error
        finally:
            del error  # Its traceback has this frame, and that cycle would keep the inputs alive.


@functools.lru_cache(8)
def _with_held_inputs(names: tuple[tuple[str, int] | None, ...]) -> RunRequest.Step:
    """Return a step that has no other field. A loop carries the same hundreds of tensors."""
    step = RunRequest.Step()
    for position, name in enumerate(names):
        if name:
            held = step.held_inputs[position]
            held.session, held.number = name
    return step
