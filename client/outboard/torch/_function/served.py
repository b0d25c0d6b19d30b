"""Jobs, saved functions and profiles of a step. They build on those of `ws.function`."""

import dataclasses
import itertools
import secrets
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from outboard._src import jobs, saved
from outboard._src.modes import current_modes
from outboard._src.profiling.measuring import measure
from outboard._src.profiling.profile import Profile
from outboard._src.trace_cache import calls as plain
from outboard._src.tracing import trees as plain_trees
from outboard._src.transport.remote_graph import StepOptions
from outboard.torch._function import trees
from outboard.torch._function.cache import Recordings
from outboard.torch._function.calls import Call
from outboard.torch._function.capture import cannot_follow
from outboard.torch._function.programs import Loop, Only, Program
from outboard.torch._function.recording import Recording
from outboard.torch._function.series import Settings, as_feeds
from outboard.torch._function.slots import Grad
from outboard.torch._lazy import blobs, box, lines, sending
from outboard.torch._lazy.values import Blob
from outboard_protocol import limits, wire


class Job(jobs.Job):
    """A job whose results are what the step returns, with tensors."""

    _recording: Recording

    def results(self) -> list[Any]:
        forms, template = self._recording.forms, self._recording.result

        def rebuilt(result: Any) -> Any:
            arrays = [x for x in plain_trees.flatten(result)[0] if isinstance(x, np.ndarray)]
            pairs = zip(template.outputs, arrays, strict=True)
            return template.build((), {k: forms[k].from_array(array) for k, array in pairs})

        return list(map(rebuilt, super().results()))


class Served:
    """The recording for a call that is not made here."""

    def __init__(self, body: Callable[..., Any], recordings: Recordings, call: Call) -> None:
        self._body, self._call, self._name = body, call, getattr(body, "__name__", "step")
        start, match = time.perf_counter(), recordings.find(call)
        # Only a new recording is sure to have guessed right for these arguments.
        while not match or not match[0].is_reusable or (match[0].has_guessed and not self._is_new):
            match, self._is_new = recordings.record(body, call), True
        self._recording, self._inputs = match
        self._recording.require_no_aliases(self._inputs)
        self._seconds = time.perf_counter() - start if self._is_new else 0.0

    _is_new = False

    def profile(self) -> Profile:
        recording, program = self._recording, Program(self._recording)
        _, feeds = as_feeds([self._inputs[position] for position in recording.used])
        sending.send()
        inputs = {position: program.feed() for position in recording.used}
        feeds += program.add_state(recording.state)
        written = {storage: index for index, storage in enumerate(recording.written_state)}
        traces = Only(program.finish(program.step(inputs, written)))
        profile = measure(self._name, traces, plain.Call(_NO_KEY, feeds), StepOptions())
        return dataclasses.replace(profile, trace_seconds=self._seconds)

    def start(self, steps: int, every: int) -> Job:
        recording, program = self._recording, Program(self._recording)
        steps, every = jobs.count_of(steps, "steps"), jobs.count_of(every, "every")
        loop, remote = self._loop("the job"), box.workspace()._remote
        _, feeds = as_feeds(self._call.inputs)
        inputs = {position: program.feed() for position in range(loop.arity)}
        program.add_state(loop.state)
        settings = Settings(recording)
        try:
            inputs |= self._numbers(program, loop, steps)
            outputs = program.step(inputs | loop.storages, loop.written)
            traced = program.finish(
                [outputs[k] for k in recording.result.outputs], recording.result
            )
            started = jobs.start(
                remote, self._name, plain.Call(_NO_KEY, feeds), StepOptions(), steps, every, traced
            )
        except BaseException:
            settings.restore()
            raise
        for slot in recording.rebound:
            if isinstance(slot, Grad) and slot not in loop.rebound:
                slot.set((), None)  # Keeping them would double what the job saves.
        job = Job(remote, started._seen)
        job._recording = recording
        return job

    def save(self, name: str) -> None:
        recording, program, call = self._recording, Program(self._recording), self._call
        limits.check_name(name, "function")
        key = self._interface()
        loop = self._loop("the saved function")
        inputs = {}
        for position, x in enumerate(call.inputs):
            if isinstance(x, float):
                weak = program.feed(wire.Weakness.FLOAT64)
                (inputs[position],) = program.speller.add(
                    "onnx.Cast", [weak], {"to": np.dtype(float)}
                )
            else:
                inputs[position] = program.feed()
        program.add_state(loop.state)
        inputs |= self._numbers(program, loop, steps=None)
        outputs = program.step(inputs | loop.storages, loop.written)
        traced = program.finish(
            [outputs[k] for k in recording.result.outputs], recording.result, key
        )
        saved.save(box.workspace()._executor, name, key.names(self._body), traced)

    def _interface(self) -> plain.TraceKey:
        """Return the arguments as a client without PyTorch would give them."""
        key = self._call.key
        assert key.structure
        args, kwargs = key.structure.children
        assert args
        assert kwargs

        def leaf(x: Any, description: Any) -> Any:
            if isinstance(description, trees.Spec):
                return plain.Fed(blobs.spec_of(description.layout), wire.Weakness.NONE)
            if description is float:
                return plain.Fed(wire.TensorSpec(np.dtype(float), ()), wire.Weakness.FLOAT64)
            return plain.Static(type(x), x)

        leaves = tuple(map(leaf, self._call.leaves, key.leaves))
        names: Any = kwargs.keys
        return plain.TraceKey(names, args.children + kwargs.children, leaves, current_modes.get())

    def _loop(self, what: str) -> Loop:
        """Return the step as a loop whose state is in blobs. Its tensors then show what those hold."""
        loop, workspace = Loop(self._recording, self._call, keeps_grads=False), box.workspace()
        if what == "the saved function" and loop.changes_numbers:
            raise cannot_follow("be saved if it steps a scheduler or counts in Python")
        if box.is_private():
            warnings.warn(
                f"at {lines.current()}: {what} and the model are in the device's private workspace, "
                "which ends with this process. To keep them, first call outboard.torch.persist or "
                "outboard.torch.use with a workspace of yours",
                RuntimeWarning,
                stacklevel=1,
            )
        sending.send()  # With this, `persist` binds the state that recording has made.
        if unbound := [storage for storage in loop.state if not storage.blob]:
            taken = {name.partition("/")[0] for name in workspace.blobs()}
            stem = self._name if self._name.isidentifier() else "step"
            prefixes = itertools.chain([stem], (f"{stem}-{k}" for k in itertools.count(2)))
            prefix, names = next(x for x in prefixes if x not in taken), set()
            for index, storage in enumerate(unbound):
                name = self._recording.state.get(storage)
                names.add(name := name if name and name not in names else f"state/{index}")
                blobs.bind(storage, f"{prefix}/{name}")
            sending.send()
        return loop

    def _numbers(self, program: Program, loop: Loop, steps: int | None) -> dict[int, str]:
        """Add the slots' numbers. Those that change are worked out now, for all the steps."""
        rows = []
        for step in range(steps if steps and loop.changes_numbers else 1):
            if (inputs := self._recording.inputs_for(self._call)) is None:
                raise cannot_follow(
                    f"be a job, since its code would take another way at step {step}"
                )
            rows.append([inputs[position] for position in loop.numbers])
            if steps:
                loop.advance(inputs)
        columns = dict(zip(loop.numbers, map(np.array, zip(*rows, strict=True)), strict=True))
        names = {k: program.constant(x[0]) for k, x in columns.items() if (x == x[0]).all()}
        if changing := [position for position in columns if position not in names]:
            add, zero = program.speller.add, np.array(0)
            counter = Blob(f"jobs/{secrets.token_hex(6)}/step", wire.TensorSpec(zero.dtype, ()))
            box.workspace().feed(counter.name, zero)
            index = program.read_blob(counter)
            for position in changing:
                (names[position],) = add(
                    "onnx.Gather", [program.constant(columns[position]), index], {}
                )
            program.assign(counter, add("onnx.Add", [index, program.constant(1)], {})[0])
        return names


_NO_KEY: Any = None
