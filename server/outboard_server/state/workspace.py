"""A workspace: named blobs, and the graphs that are registered to run on them."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from outboard.errors import (
    GraphNotFoundError,
    ResultLostError,
    StaleGraphError,
    WorkspaceNotFoundError,
    quoted,
)
from outboard_kernels.program import Spec
from outboard_server.compiler.scope import missing_blob
from outboard_server.execution.device import Device, Devices
from outboard_server.execution.residency import Stored
from outboard_server.execution.run import Outcome, Run, Tensor, describe
from outboard_server.graph.model import Function
from outboard_server.quotas.accounts import Account, current_caller
from outboard_server.quotas.caches import ChargedCache
from outboard_server.scheduling.interrupt import Interrupt
from outboard_server.scheduling.turns import BriefTurn, Turn
from outboard_server.state.contents import Contents, Image
from outboard_server.state.receipts import CallId, Receipt, Receipts
from outboard_server.state.sessions import Sessions
from outboard_server.state.streams import Streams, inherited_by_a_fork
from outboard_server.state.transaction import Options, Transaction, stored_bytes

Loan = Callable[[Sequence[Tensor], Interrupt], list[Tensor]]

_FUNCTION_BYTES = 256 << 20
_BYTES_PER_WORKSPACE = 8192
_REPEAT_SECONDS = 0.5
_SMALL_RESULT_BYTES = 256 << 10


class Workspace:
    """Whatever reads or changes what it holds does so in its order: see `Workers.in_order`."""

    def __init__(
        self, owner: Account, name: str, devices: Devices, home: Device, image: Image
    ) -> None:
        """Takes the image over. It is charged to its owner, past their quotas if need be."""
        self.owner = owner
        self.name = name
        self.path = f"{owner.user}/{name}"
        self.home = home
        self.named_device = image.device
        self.history = image.history
        self.grants = image.grants  # after changing these, `jobs`, `models` or
        self.jobs = image.jobs  # `saved_functions`, call `note_change`
        self.receipts = Receipts(image.lanes)
        self.sessions = Sessions()
        self.is_deleted = False
        self.interludes: list[Callable[[], None]] = []  # see `Workers.between_changes`
        self._devices = devices
        self._functions: ChargedCache[Function] = ChargedCache(_FUNCTION_BYTES)
        self._readers_streams: dict[str, Streams] = {}
        self._charges = owner.memory.charge(0), owner.disk.charge(0)
        self._take(image.contents)

    @property
    def nbytes(self) -> int:
        """What it counts for in its owner's quotas."""
        return self._charges[0].nbytes

    def specs(self, names: Sequence[str] = ()) -> dict[str, Spec]:
        """Of those blobs that exist among `names`, or of all. Needs no order."""
        found = ((name, self._blobs.get(name)) for name in names or list(self._blobs))
        return {name: blob.spec for name, blob in found if blob}

    def feed(self, name: str, array: np.ndarray) -> None:
        """A new blob waits in host memory for the first run that needs it."""
        self._require_existence()
        old = [self._blobs.get(name)]
        (buffer,) = self.home.memory.writable(old)
        if buffer and buffer.spec == Spec(array.dtype, array.shape):  # keep its address
            fresh = self.home.memory.adopt([self.home.backend.upload(array, buffer)], old)
            self._commit({name: fresh[0]} if fresh else {})
        else:
            self.feed_together({name: array})

    def feed_together(self, arrays: Mapping[str, np.ndarray]) -> None:
        """All of the blobs, or none if they do not fit."""
        self._require_existence()
        blobs = {name: Stored(array) for name, array in arrays.items()}
        self.require_room(self._growth(blobs), "the data")
        self._commit(blobs)

    def fetch(self, name: str) -> np.ndarray:
        """A version that later changes leave alone."""
        return self._blob(name).read()

    def delete(self, name: str) -> None:
        self._resize(-stored_bytes(name, self._blob(name).spec))
        del self._blobs[name]
        self.history.advance()

    def once(self, call: CallId | None, change: Callable[[], None]) -> None:
        """Make a change, unless this call has made it before."""
        if not self.receipts.find(call):
            change()
            self.receipts.record(call, Receipt(1, []))

    def require_room(self, nbytes: int, what: str) -> None:
        """For growth whose memory the caller has been charged for already."""
        self.owner.disk.require(nbytes, what)
        if current_caller.get().account is not self.owner:
            self.owner.memory.require(nbytes, what)

    def note_change(self, recount: bool = True) -> None:
        """Without `recount` if nothing has grown or shrunk, which is quicker."""
        if recount:
            self._recount()
        self.history.advance()

    def register(self, function: Function) -> None:
        """Needs no order."""
        self._device_for(function)
        account = current_caller.get().account
        charge = account.memory.charge(function.nbytes, "the graph")
        self._functions.put(function.handle, function, account, charge)

    def describe(self, function: Function, feeds: Sequence[Spec], turn: Turn) -> list[Spec]:
        """Needs no order."""
        self.require_current(function)
        return describe(self._blobs, function, feeds, turn)

    def require_current(self, function: Function) -> None:
        """Refuse a graph that has a copy of a model or saved function which is no longer here."""
        for name, version in function.assumed_models.items():
            if (model := self.models.get(name)) is None or model.version != version:
                raise StaleGraphError(f"the model {quoted(name)} has been replaced or deleted")
        for name, version in function.assumed_functions.items():
            if (saved := self.saved_functions.get(name)) is None or saved.version != version:
                raise StaleGraphError(f"the function {quoted(name)} has been replaced or deleted")

    def function(self, handle: str) -> Function:
        if (function := self._functions.get(handle)) is None:
            raise GraphNotFoundError(f"no graph is registered as {quoted(handle)}")
        return function

    def turn(self, interrupt: Interrupt, device: Device | None = None, brief: bool = False) -> Turn:
        """The caller's turn on a device, by default this workspace's."""

        def check() -> None:
            self._require_existence()
            interrupt.check()

        kind = BriefTurn if brief else Turn
        return kind((device or self.home).turns, current_caller.get().account.user, check)

    def step(
        self,
        handle: str,
        inputs: Sequence[Tensor],
        interrupt: Interrupt,
        options: Options,
        done: int = 0,
    ) -> tuple[int, list[Tensor]]:
        """Run a registered graph, as far as an earlier copy of this call has not.

        Gives how many of its runs are `done`, and the last one's outputs. Many repeats take
        several calls, so that snapshots and other clients get their turn in between.
        """
        receipt = self.receipts.find(options.call) or Receipt(0, None)
        if receipt.runs > options.repeats or (receipt.outputs is not None and not receipt.runs):
            if receipt.outputs is None:
                raise ResultLostError(
                    "the call took effect, but so long ago that its result is gone"
                )
            return 1 + options.repeats, [x if options.hold else x.read() for x in receipt.outputs]
        if not receipt.runs and self.receipts.is_overtaken(options.call):
            raise ResultLostError("its result is gone, and later steps have changed what it read")
        function, done = self.function(handle), max(done, receipt.runs)
        pause_at = time.monotonic() + _REPEAT_SECONDS
        while True:
            revision = self.history.revision
            outputs, done = self.run(function, inputs, interrupt, options), done + 1
            if options.call and self.history.revision != revision:
                self.receipts.record(options.call, Receipt(done, list(map(_kept, outputs))))
            elif options.call and _is_worth_a_receipt(outputs, options):
                self.receipts.record(options.call, Receipt(0, list(map(_kept, outputs))))
            if done > options.repeats or time.monotonic() > pause_at:
                return done, outputs

    def run(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        interrupt: Interrupt,
        options: Options,
    ) -> list[Tensor]:
        """One run, all or nothing, at the current caller's expense."""
        self.require_current(function)
        state = Transaction(
            self._blobs,
            self._streams,
            self.require_room,
            function,
            options,
            interludes=self.interludes,
        )
        outputs, changes, has_assigned = self._execute(state, function, inputs, interrupt, options)
        if has_assigned and not options.dry:
            self._commit({key: new for key, new in changes.items() if isinstance(key, str)})
        return outputs

    def streams_of_reader(self, user: str) -> Streams:
        """A reader's draws must not change what the owner draws next. Needs no order."""
        return self._readers_streams.setdefault(user, Streams())

    def lend(self, handle: str, streams: Streams, options: Options) -> Loan:
        """A run for a reader, on the blobs as they are now. It needs no order, so delays nobody."""
        function, blobs = self.function(handle), self._blobs.copy()
        self.require_current(function)
        for name in blobs.keys() & function.blobs_read:
            blobs[name].is_shared = True
        state = Transaction(blobs, streams, self.require_room, function, options, read_only=True)

        def run_on_loan(inputs: Sequence[Tensor], interrupt: Interrupt) -> list[Tensor]:
            for _ in range(1 + options.repeats):
                outputs = self._execute(state, function, inputs, interrupt, options).outputs
            return outputs

        return run_on_loan

    def capture(self) -> Image:
        """The workspace as it is now. It copies no tensor, and later changes leave it alone."""
        contents = Contents(self._blobs, self._streams.states, self.saved_functions, self.models)
        return Image(
            *(contents.copy(), self.history.copy(), dict(self.grants), dict(self.jobs)),
            *(self.receipts.copy(), self.named_device),
        )

    def contents_for_a_fork(self) -> Contents:
        contents = self.capture().contents
        contents.streams = inherited_by_a_fork(contents.streams)
        return contents

    def replace_contents(self, contents: Contents) -> None:
        """As restoring a checkpoint does. It takes them over."""
        self._require_existence()
        self._take(contents)
        self.history.advance()

    def close(self) -> None:
        """Stop its runs, and free what open streams would otherwise keep. Needs no order."""
        self.is_deleted = True
        self.sessions.clear()
        self._functions.forget()
        for charge in self._charges:
            charge.resize(0)

    def _execute(
        self,
        state: Transaction,
        function: Function,
        inputs: Sequence[Tensor],
        interrupt: Interrupt,
        options: Options,
    ) -> Outcome:
        account, device = current_caller.get().account, self._device_for(function)
        with self.turn(interrupt, device, options.brief) as turn:
            outcome = Run(device, turn, account, state, function, inputs, options.hold).execute()
        state.keep_streams(outcome.changes)
        return outcome

    def _take(self, contents: Contents) -> None:
        self._blobs, self._streams = contents.blobs, Streams(contents.streams)
        self.saved_functions, self.models = contents.saved_functions, contents.models
        self._recount()

    def _commit(self, blobs: Mapping[str, Stored]) -> None:
        if blobs:
            self._resize(self._growth(blobs))
            self._blobs.update(blobs)
        self.history.advance()

    def _growth(self, blobs: Mapping[str, Stored]) -> int:
        pairs = ((name, self._blobs.get(name), new) for name, new in blobs.items())
        return sum(
            stored_bytes(name, new.spec) - (stored_bytes(name, old.spec) if old else 0)
            for name, old, new in pairs
            if not old or old.spec != new.spec
        )

    def _recount(self) -> None:
        parts = [stored_bytes(name, blob.spec) for name, blob in self._blobs.items()]
        parts += [a.nbytes for saved in self.saved_functions.values() for a in saved.arrays]
        parts += [len(m.skeleton) + len(m.graph.serialized) for m in self.models.values()]
        parts += [a.nbytes for model in self.models.values() for a in model.graph.constants]
        parts += [t.spec.nbytes for job in self.jobs.values() for t in job.tensors]
        self._resize(_BYTES_PER_WORKSPACE + sum(parts) - self.nbytes)

    def _resize(self, growth: int) -> None:
        for charge in self._charges if not self.is_deleted else ():
            charge.resize(charge.nbytes + growth)

    def _device_for(self, function: Function) -> Device:
        return self._devices.named(function.device) if function.device else self.home

    def _blob(self, name: str) -> Stored:
        self._require_existence()
        if name not in self._blobs:
            raise missing_blob(name, self._blobs)
        return self._blobs[name]

    def _require_existence(self) -> None:
        if self.is_deleted:
            raise WorkspaceNotFoundError(f"the workspace {quoted(self.name)} has been deleted")


def _is_worth_a_receipt(outputs: Sequence[Tensor], options: Options) -> bool:
    """For a step that changed nothing. Sent again, it might find what later steps have changed."""
    nbytes = sum([x.nbytes for x in outputs if isinstance(x, np.ndarray)])
    return not (options.hold or options.dry or options.repeats) and nbytes <= _SMALL_RESULT_BYTES


def _kept(output: Tensor) -> Stored:
    if isinstance(output, Stored):
        return output
    kept = Stored(output)
    kept.paid_by = current_caller.get().account.memory.charge(output.nbytes)
    return kept
