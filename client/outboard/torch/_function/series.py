"""`Function.map`. While one recording serves the batches, its steps run ahead of their results."""

import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch

from outboard._src import pipeline
from outboard._src.eager.tensor import EagerTensor
from outboard._src.transport import outcomes
from outboard._src.transport.remote_graph import StepOptions
from outboard._src.transport.session import Held
from outboard.torch._function import trees
from outboard.torch._function.calls import Call
from outboard.torch._function.capture import WRONG_GUESS, cannot_follow
from outboard.torch._function.programs import Loop, Only, Program
from outboard.torch._function.recording import Recording
from outboard.torch._function.slots import Item
from outboard.torch._lazy import box, record, sending
from outboard.torch._lazy.values import Value
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import RemoteTensor, empty
from outboard_protocol.errors import Error, TracingError

_Run = Callable[[Call], tuple[Any, Recording]]


class Steps:
    """The results of `Function.map`, in order.

    Steps run ahead of the loop that takes their results. Leaving that loop, or `close`, cancels
    the rest, and `committed` then tells exactly how many took effect.
    """

    def __init__(self, run: _Run, batches: Iterable[Any]) -> None:
        self._series = _Series(run, iter(batches))
        self._results = self._series.results()

    @property
    def committed(self) -> int:
        """How many steps are known to have committed. They are always the first ones."""
        return self._series.committed

    def close(self) -> None:
        self._results.close()

    def __iter__(self) -> Iterator[Any]:
        yield from self._results  # A loop that drops this generator thereby closes the results.

    def __next__(self) -> Any:
        return next(self._results)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Settings:
    """What a recording's slots and schedulers hold at one moment."""

    def __init__(self, recording: Recording) -> None:
        self._slots = {slot: slot.get(()) for slot in recording.reads if isinstance(slot, Item)}
        schedulers = [scheduler for scheduler, _ in recording.deferred]
        for scheduler in schedulers:
            schedulers += getattr(scheduler, "_schedulers", ())
        dicts = [x for each in schedulers for x in (vars(each), *each.optimizer.param_groups)]
        self._dicts = [(x, x.copy()) for x in dicts]

    def restore(self) -> None:
        for slot, contents in self._slots.items():
            slot.set((), contents)
        for items, before in self._dicts:
            items.update(before)

    def numbers(self) -> list[Any]:
        leaves = trees.flatten(list(self._slots.values()))[0]
        return [id(x) if isinstance(x, torch.Tensor) else x for x in leaves]


def as_feeds(inputs: Sequence[Any]) -> tuple[list[Any], list[np.ndarray | Held]]:
    """Return copies of a call's inputs, and the same as a step takes them."""
    copies = list(map(_copy, inputs))
    values = {k: access.read(x) for k, x in enumerate(copies) if isinstance(x, RemoteTensor)}
    if any(value.place is None for value in values.values()):
        sending.send()
    places = [
        values.get(k) or (access.from_cpu(x) if torch.is_tensor(x) else Value(np.array(x)))
        for k, x in enumerate(copies)
    ]
    return copies, [value.place for value in places]  # type: ignore[misc]


def _copy(x: Any) -> Any:
    if isinstance(x, RemoteTensor) and isinstance(place := access.read(x).place, np.ndarray):
        access.write(copy := empty(x._layout), Value(place))
        return copy
    return x.detach().clone() if isinstance(x, torch.Tensor) else x


class _Series:
    def __init__(self, run: _Run, batches: Iterator[Any]) -> None:
        self._run, self._batches = run, batches
        self._next: Call | None = None  # It has been taken from the batches, and not yet run.
        self._done = 0  # before the steps of `_ahead`
        self._ahead: pipeline.Steps | None = None

    @property
    def committed(self) -> int:
        return self._done + (self._ahead.committed if self._ahead else 0)

    def results(self) -> Generator[Any, None, None]:
        try:
            yield from self._all()
        except Error as error:
            error.args = (f"step {self.committed}: {re.sub(r'^step [0-9]+: ', '', str(error))}",)
            raise

    def _all(self) -> Iterator[Any]:
        """Make plain calls until they have become alike. Running ahead costs another graph."""
        last, streak, patience = None, 0, 0
        while call := self._take():
            result, recording = self._call(call)
            before = _moment(recording)
            yield result
            patience += recording is not last
            streak = (streak + 1 if recording is last else 1) if _moment(recording) == before else 0
            last = recording
            if streak >= patience and recording.is_reusable:
                done = self._done
                yield from self._run_ahead(recording, call)
                streak, patience = 0, patience * (2 if self._done == done else 1)

    def _take(self) -> Call | None:
        call, self._next = self._next, None
        for batch in () if call else self._batches:
            return Call.of(batch if isinstance(batch, tuple | list) else (batch,), {})
        return call

    def _call(self, call: Call) -> tuple[Any, Recording]:
        try:
            with record.lock:
                outcome = self._run(call)
        except BaseException as error:
            self._done += bool(outcomes.took_effect(error))
            raise
        self._done += 1
        return outcome

    def _run_ahead(self, recording: Recording, example: Call) -> Iterator[Any]:
        self._next = self._take()
        if not self._next or self._next.key != example.key or recording.edited:
            return
        with record.lock:
            try:
                loop = Loop(recording, self._next, keeps_grads=True)
            except TracingError:
                return
            sending.send()
            # Only a plain call saves a scheduler along with the step.
            if loop.changes_numbers and any(storage.blob for storage in loop.written):
                return
            in_flight: deque[tuple[Call, Settings]] = deque()
            self._ahead = ahead = self._pipeline(loop, example, in_flight)
        answered, has_guessed_wrong, count = 0, False, len(recording.result.outputs)
        try:
            for arrays in ahead:
                in_flight.popleft()
                answered += 1
                result = recording.result_from(arrays[len(arrays) - count :])
                before = _moment(recording)
                yield result
                if in_flight and _moment(recording) != before:
                    raise cannot_follow(
                        "follow a change that the loop over `map` makes to a rate or the model, "
                        "since later steps have been sent; make it in the source of batches"
                    )
        except Error as error:
            if WRONG_GUESS not in str(error):
                raise
            has_guessed_wrong = True
        finally:
            ahead.close()
            self._done, self._ahead = self.committed, None
            undone = list(in_flight)[ahead.committed - answered :]
            if undone and loop.changes_numbers:
                undone[0][1].restore()
        if has_guessed_wrong:
            yield from self._again(loop, undone)

    def _again(self, loop: Loop, undone: list[tuple[Call, Settings]]) -> Iterator[Any]:
        """Make the calls that a wrong guess has stopped. Their source may have set the rates."""
        latest = Settings(loop.recording)
        for call, settings in undone:
            if not loop.changes_numbers:
                settings.restore()
            yield self._call(call)[0]
        if not loop.changes_numbers:
            latest.restore()

    def _pipeline(
        self, loop: Loop, example: Call, in_flight: deque[tuple[Call, Settings]]
    ) -> pipeline.Steps:
        recording, program = loop.recording, Program(loop.recording)
        executor = box.workspace()._executor
        positions = [*range(loop.arity), *loop.numbers]

        def as_arguments(feeds: list[np.ndarray | Held]) -> list[Any]:
            return [EagerTensor(executor, x) if isinstance(x, Held) else x for x in feeds]

        state = as_arguments(program.add_state(loop.state))
        inputs = {position: program.feed() for position in positions}
        outputs = program.step_of(loop, inputs)
        options = StepOptions(carried=len(program.graph.outputs))
        traced = program.finish(outputs)
        values = [storage.value for storage in loop.state]

        def batches() -> Iterator[tuple[Any, ...]]:
            while call := self._take():
                with record.lock:
                    inputs = recording.inputs_for(call) if call.key == example.key else None
                    is_intact = values == [storage.value for storage in loop.state]
                    if inputs is None or not is_intact or recording.broken_guard():
                        self._next = call
                        return
                    recording.require_no_aliases(inputs)
                    copies, feeds = as_feeds([inputs[position] for position in positions])
                    given = iter(copies)
                    leaves = [
                        next(given) if trees.varies(kind) else x
                        for x, kind in zip(call.leaves, call.key.leaves, strict=True)
                    ]
                    in_flight.append((call._replace(leaves=leaves), Settings(recording)))
                    loop.advance(inputs)
                yield *state, *as_arguments(feeds)

        for storage in loop.written:
            assert storage.value
            storage.value.copy = None
        torch.autograd.graph.increment_version(recording.versioned)
        return pipeline.Steps(Only(traced), batches(), options)


def _moment(recording: Recording) -> Any:
    """Return what tells whether anything has changed on which the next step depends."""
    values = [storage.value for storage in recording.state]
    return Settings(recording).numbers(), values, recording.broken_guard()
