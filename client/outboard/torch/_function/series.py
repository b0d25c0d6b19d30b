"""`Function.map`. While one recording serves the batches, its steps run ahead of their results."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from outboard._src.eager.tensor import EagerTensor
from outboard._src.pipeline import Pipeline
from outboard._src.transport import outcomes
from outboard._src.transport.remote_graph import StepOptions
from outboard._src.transport.session import Held
from outboard.torch._function import flux, trees
from outboard.torch._function.calls import Call
from outboard.torch._function.capture import cannot_follow, is_wrong_guess
from outboard.torch._function.loops import Loop, Settings
from outboard.torch._function.programs import Only, Program, as_feeds
from outboard.torch._function.recording import Recording
from outboard.torch._lazy import box, record, sending
from outboard_protocol.errors import Error, TracingError

_Run = Callable[[Call], tuple[Any, Recording]]


class Series:
    """The source of a `map`. While its steps run ahead, the loop cannot use what they write."""

    def __init__(self, run: _Run, batches: Iterable[Any]) -> None:
        self._run, self._batches = run, iter(batches)
        self._next: Call | None = None  # It has been taken from the batches, and not yet run.
        self._done = 0  # before the steps of `_ahead`
        self._ahead: Pipeline | None = None

    @property
    def committed(self) -> int:
        return self._done + (self._ahead.committed if self._ahead else 0)

    def results(self) -> Iterator[Any]:
        """Make plain calls until they have become alike. Running ahead costs another graph."""
        last, streak, patience = None, 0, 0
        call = self._take()
        while call:
            result, recording = self._call(call._replace(fetches_result=True))
            before, is_used = _moment(recording), flux.watch_use(recording)
            yield result
            is_undisturbed = _moment(recording) == before
            example, call = call, self._take()
            patience += recording is not last
            streak = streak + 1 if recording is last else 1
            streak, last = streak if is_undisturbed and not is_used() else 0, recording
            if call and call.key == example.key and streak >= patience:
                done, self._next = self._done, call
                yield from self._run_ahead(recording, call)
                streak, patience = 0, patience * (2 if self._done == done else 1)
                call = self._take()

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
        if recording.edited or not recording.is_reusable:
            return
        with record.lock:
            try:
                loop = Loop(recording, example, keeps_grads=True)
            except TracingError:
                return
            sending.send()
            # Only a plain call saves a scheduler along with the step.
            if loop.changes_numbers and any(storage.blob for storage in loop.written):
                return
            in_flight: deque[tuple[Call, Settings]] = deque()
            self._ahead = ahead = self._pipeline(loop, example, in_flight)
            values = flux.withdraw(loop.written)
        answered, has_guessed_wrong, count = 0, False, len(recording.result.outputs)
        answers = ahead.results()
        try:
            for arrays in answers:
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
            if not is_wrong_guess(error):
                raise
            has_guessed_wrong = True
        finally:
            try:
                answers.close()
            finally:
                flux.give_back(values)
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
    ) -> Pipeline:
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

        def batches() -> Iterator[tuple[Any, ...]]:
            values = [storage.value for storage in loop.state]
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

        torch.autograd.graph.increment_version(recording.versioned)
        return Pipeline(Only(traced), batches(), options)


def _moment(recording: Recording) -> Any:
    """Return what tells whether anything has changed on which the next step depends."""
    values = [storage.value for storage in recording.state]
    return Settings(recording).numbers(), values, recording.broken_guard()
