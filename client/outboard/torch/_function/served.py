"""Jobs, saved functions and profiles of a step. They build on those of `ws.function`."""

import contextlib
import dataclasses
import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from outboard._src import job_arguments, jobs, saved
from outboard._src.job_history import Entry
from outboard._src.job_options import JobOptions
from outboard._src.modes import current_modes
from outboard._src.profiling.measuring import measure
from outboard._src.profiling.profile import Profile
from outboard._src.trace_cache import calls as plain
from outboard._src.trace_cache.cache import Traced
from outboard._src.tracing import trees as plain_trees
from outboard._src.transport.remote_graph import StepOptions
from outboard._src.workspace import Workspace
from outboard.torch._function import trees
from outboard.torch._function.cache import Recordings
from outboard.torch._function.calls import Call
from outboard.torch._function.capture import cannot_follow
from outboard.torch._function.loops import Loop, Settings
from outboard.torch._function.programs import Only, Program, as_feeds
from outboard.torch._function.recording import Recording
from outboard.torch._function.slots import Grad
from outboard.torch._lazy import blobs, box, lines, record, sending
from outboard.torch._lazy.values import Blob
from outboard.torch._persist import commits
from outboard.torch._persist.timelines import Timeline, Timelines
from outboard.torch._tensors import generator
from outboard_protocol import limits, wire
from outboard_protocol.errors import InvalidArgumentError, NotFoundError, TracingError

_MAX_RECORDINGS = 3  # The first of a step may only find out which state it has.
_FLOAT = np.dtype(np.float64)
_NO_KEY: Any = None  # `Only` needs none.


class Job(jobs.Job):
    """A job whose results and evaluations are what its functions return, with tensors."""

    def __init__(
        self,
        job: jobs.Job,
        step: Recording,
        evaluation: Recording | None,
        follow: Callable[[int], None],
    ) -> None:
        super().__init__(job._remote, job._seen)
        self._step, self._evaluation, self._follow = step, evaluation, follow

    def _after_end(self, steps_done: int) -> None:
        with record.lock:
            self._follow(steps_done)
            self._tidy()

    def resume(self) -> Self:
        if super().resume().status != "running":  # It may have ended before it was seen to run.
            self._after_end(self.steps_done)
        return self

    def delete(self) -> None:
        super().delete()
        with record.lock:
            self._tidy(self.id)

    def _tidy(self, *deleted: str) -> None:
        if (workspace := box.present()) and workspace._remote.is_same(self._remote):
            _drop_job_blobs(workspace, *deleted)

    def results(self) -> list[Any]:
        return [_rebuilt(result, self._step) for result in super().results()]

    def history(self, since: int = 0) -> list[Entry]:
        return [
            x._replace(
                result=_rebuilt(x.result, self._step),
                evaluation=_rebuilt(x.evaluation, self._evaluation),
            )
            for x in super().history(since)
        ]


def _rebuilt(result: Any, recording: Recording | None) -> Any:
    arrays = [x for x in plain_trees.flatten(result)[0] if isinstance(x, np.ndarray)]
    return recording.result_from(arrays) if recording and result is not None else result


class Served:
    """The recording for a call that is not made here."""

    def __init__(self, body: Callable[..., Any], recordings: Recordings, call: Call) -> None:
        self._body, self._call, self._name = body, call, getattr(body, "__name__", "step")
        self._seconds, start, match = 0.0, time.perf_counter(), recordings.find(call)
        # Only a new recording is sure to have guessed right for these arguments.
        if not match or match[0].has_guessed:
            attempts = (recordings.record(body, call) for _ in range(_MAX_RECORDINGS))
            if not (match := next((x for x in attempts if x[0].is_reusable), None)):
                raise cannot_follow(
                    "run on the server alone if each call changes the model's setup"
                )
            self._seconds = time.perf_counter() - start
        self._recording, self._inputs = match
        self._recording.require_no_aliases(self._inputs)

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

    def start(self, options: JobOptions, evaluating: Callable[[], "Served"] | None) -> Job:
        recording, program = self._recording, Program(self._recording)
        arguments = job_arguments.encode(self._interface(), self._body, self._call.inputs)
        loop = Loop(recording, self._call, keeps_grads=False)
        inputs = {position: program.feed() for position in range(loop.arity)}
        _drop_job_blobs(workspace := box.workspace())
        settings, job_id = Settings(recording), jobs.new_id()
        loan = generator.Loan(_generator_of(job_id))
        modes = {x: x.get(()) for x in filter(recording.training.is_set_first, recording.rebound)}
        try:
            self._keep_in_blobs(loop, "the job", loan)
            # The evaluation must find the modules in the modes that the step leaves, and the
            # step's tensors in the storages that they have only now.
            for slot in modes:
                slot.set((), recording.rebound[slot].build((), {}))
            evaluator = evaluating() if evaluating else None
            evaluation = evaluator._as_evaluation(recording, loan) if evaluator else None
            evaluated = evaluator._recording if evaluator else None
            program.add_state(loop.state)
            before = evaluated and Settings(evaluated).numbers()
            timelines = Timelines()
            numbers = self._numbers(loop, options.steps, timelines.note_step)
            timelines.leave_to_job()
            inputs |= _by_step(program, numbers, timelines.finish(), _counter_of(job_id))
            if evaluated and Settings(evaluated).numbers() != before:
                raise cannot_follow("evaluate with a Python number that the step changes")
            step = self._prepared(program.finish(program.step_of(loop, inputs), recording.result))
            remote = workspace._remote
            job = jobs.start(remote, self._name, arguments, options, step, evaluation, job_id)
        except BaseException as error:
            loan.end(is_taken=False)
            settings.restore()
            for slot, mode in modes.items():
                slot.set((), mode)
            if isinstance(error, InvalidArgumentError | TracingError):  # No job has started.
                _drop_job_blobs(workspace, job_id)
            raise
        loan.end(is_taken=generator.state()._storage in loop.written)
        for slot in recording.rebound:
            if isinstance(slot, Grad) and slot not in loop.rebound:
                slot.set((), None)  # Keeping them would add much to what the job saves.
        position, left = options.steps, Settings(recording)

        def follow(steps_done: int) -> None:
            """Bring the Python part to where the job has ended."""
            nonlocal position, left
            loan.take_back(remote.fetch)
            if not loop.changes_numbers or steps_done == position:
                return
            if left.are_current():
                settings.restore()
                self._numbers(loop, steps_done)
                timelines.leave_to_job()
                left = Settings(recording)
            else:  # The program has gone on or restored a checkpoint, so only the blobs can tell.
                commits.catch_up_with_job(remote)
            position = steps_done

        return Job(job, recording, evaluated, follow)

    def save(self, name: str) -> None:
        recording, program = self._recording, Program(self._recording)
        limits.check_name(name, "function")
        loan = generator.Loan(f"functions/{name}/generator")
        loop, key = Loop(recording, self._call, keeps_grads=False), self._interface()
        for condition in recording.conditions:
            if min(condition.positions(self._inputs)) < loop.arity:
                what = "be saved if it needs a float argument as a plain number, as a branch does"
                raise cannot_follow(what, condition.line)
        numbers = self._fixed_numbers(loop, "be saved")
        inputs = {}
        for position, x in enumerate(self._call.inputs):
            if isinstance(x, float):
                weak = [program.feed(wire.Weakness.FLOAT64)]
                inputs[position] = program.speller.add("onnx.Cast", weak, {"to": _FLOAT})[0]
            else:
                inputs[position] = program.feed()
        try:
            self._keep_in_blobs(loop, "the saved function", loan)
            program.add_state(loop.state)
            inputs |= {position: program.constant(x[0]) for position, x in numbers.items()}
            traced = program.finish(program.step_of(loop, inputs), recording.result, key)
        finally:
            loan.end(is_taken=generator.state()._storage in loop.written)
        saved.save(box.workspace()._executor, name, key.names(self._body), traced)

    def _as_evaluation(self, step: Recording, loan: generator.Loan) -> jobs.Prepared:
        """Return the call as one that leaves the device's generator as it is.

        If it writes anything else, the server refuses it and names the blob.
        """
        recording, program = self._recording, Program(self._recording)
        for slot in filter(step.training.is_read_first, recording.rebound):
            raise cannot_follow(
                f"repeat on the server if its evaluation changes `{slot.name}`, which the step "
                "then uses; begin the step with model.train()"
            )
        loop = Loop(recording, self._call, keeps_grads=False)
        numbers = self._fixed_numbers(loop, "evaluate")
        self._keep_in_blobs(loop, "the job", loan)
        inputs = {position: program.feed() for position in range(loop.arity)}
        program.add_state(loop.state)
        inputs |= {position: program.constant(x[0]) for position, x in numbers.items()}
        loop.written.pop(generator.state()._storage, None)
        return self._prepared(program.finish(program.step_of(loop, inputs), recording.result))

    def _prepared(self, traced: Traced) -> jobs.Prepared:
        call = plain.Call(_NO_KEY, as_feeds(self._call.inputs)[1])
        return jobs.Prepared(traced, call, StepOptions())

    def _interface(self) -> plain.TraceKey:
        """Return the arguments as a client without PyTorch would give them."""
        key = self._call.key
        structure: Any = key.structure
        args, kwargs = structure.children

        def leaf(x: Any, description: Any) -> Any:
            if isinstance(description, trees.Spec):
                return plain.Fed(blobs.spec_of(description.layout), wire.Weakness.NONE)
            if description is float:
                return plain.Fed(wire.TensorSpec(_FLOAT, ()), wire.Weakness.FLOAT64)
            return plain.Static(type(x), x)

        leaves = tuple(map(leaf, self._call.leaves, key.leaves))
        children = args.children + kwargs.children
        return plain.TraceKey(kwargs.keys, children, leaves, current_modes.get())

    def _keep_in_blobs(self, loop: Loop, what: str, loan: generator.Loan) -> None:
        """Put the state into blobs. The model's tensors then show whatever those hold."""
        workspace = box.workspace()
        if box.is_private():
            warnings.warn(
                f"at {lines.current()}: {what} and the model are in the device's private "
                "workspace, which ends with this process. To keep them, first call "
                "outboard.torch.persist or outboard.torch.use with a workspace of yours",
                RuntimeWarning,
                stacklevel=1,
            )
        if generator.state()._storage in loop.state:
            loan.begin()
        sending.send()  # With this, `persist` binds the state that recording has made.
        foreign = {x for x in loop.state if x.value and x.value.is_foreign} - loop.written.keys()
        if unbound := [x for x in loop.state if not x.blob and x not in foreign]:
            taken = {name.partition("/")[0] for name in workspace.blobs()}
            stem = self._name if self._name.isidentifier() else "step"
            prefixes = itertools.chain([stem], (f"{stem}-{k}" for k in itertools.count(2)))
            prefix, names = next(x for x in prefixes if x not in taken), set()
            for index, storage in enumerate(unbound):
                name = self._recording.state.get(storage)
                names.add(name := name if name and name not in names else f"state/{index}")
                blobs.bind(storage, f"{prefix}/{name}")
            sending.send()

    def _numbers(
        self, loop: Loop, steps: int, after_each: Callable[[], None] = lambda: None
    ) -> dict[int, np.ndarray]:
        """Do the Python part of the steps now. Return each slot's number at each, by position."""
        rows = []
        for step in range(steps if loop.changes_numbers else 1):
            if (inputs := self._recording.inputs_for(self._call)) is None:
                raise cannot_follow(f"repeat on the server, as step {step} would take another way")
            rows.append({position: inputs[position] for position in loop.numbers})
            loop.advance(inputs)
            if loop.changes_numbers:
                after_each()
        return {position: np.array([row[position] for row in rows]) for position in loop.numbers}

    def _fixed_numbers(self, loop: Loop, what: str) -> dict[int, np.ndarray]:
        """Return the slots' numbers, and raise unless all calls can do without Python."""
        recording, settings = self._recording, Settings(self._recording)
        if recording.deferred:
            raise cannot_follow(f"{what} if it steps a scheduler; pass the rate as an argument")
        try:
            numbers = self._numbers(loop, steps=2)
        finally:
            settings.restore()
        if not all(map(_is_fixed, numbers.values())):
            raise cannot_follow(f"{what} if it counts in Python; count in a tensor")
        return numbers


def _by_step(
    program: Program, numbers: dict[int, np.ndarray], timelines: list[Timeline], blob: str
) -> dict[int, str]:
    """Add numbers to a program, and return their names. Have it write the timelines' blobs.

    What changes is looked up by a blob that counts the steps.
    """
    names = {k: program.constant(x[0]) for k, x in numbers.items() if _is_fixed(x)}
    changing = [position for position in numbers if position not in names]
    if changing or timelines:
        add, zero = program.speller.add, np.array(0)
        counter = Blob(blob, wire.TensorSpec(zero.dtype, ()))
        box.workspace().feed(counter.name, zero)
        index = program.speller.read(counter)
        for position in changing:
            table = program.constant(numbers[position])
            names[position] = add("onnx.Gather", [table, index], {})[0]
        for name, fixed, by_step, order in timelines:
            row = add("onnx.Gather", [program.constant(by_step), index], {})
            parts = add("onnx.Concat", [program.constant(fixed), *row], {"axis": 0})
            (text,) = add("onnx.Gather", [*parts, program.constant(order)], {})
            program.speller.assign(Blob(name, wire.TensorSpec(fixed.dtype, fixed.shape)), text)
        program.speller.assign(counter, add("onnx.Add", [index, program.constant(1)], {})[0])
    return names


def _counter_of(job_id: str) -> str:
    return f"jobs/{job_id}/step"


def _generator_of(job_id: str) -> str:
    return f"jobs/{job_id}/generator"


def _drop_job_blobs(workspace: Workspace, *ended: str) -> None:
    """Delete the counters and generators of jobs that have ended. A failed one may resume.

    A job that has been deleted is not listed, so its id must be given.
    """
    if names := {name for name in workspace.blobs() if name.startswith("jobs/")}:
        ended += tuple(job.id for job in workspace.jobs() if job.status in ("done", "cancelled"))
        for name in names & {*map(_counter_of, ended), *map(_generator_of, ended)}:
            with contextlib.suppress(NotFoundError):  # Another client has been quicker.
                workspace.delete(name)


def _is_fixed(by_step: np.ndarray) -> bool:
    return bool((by_step == by_step[0]).all())
