"""Reads the results and evaluations that a job has kept. See JobResults in jobs.proto."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from outboard._src.saved.interface import decode_tree
from outboard._src.tracing import trees
from outboard._src.transport import transfers
from outboard_protocol import wire
from outboard_protocol.v1 import jobs_pb2 as pb
from outboard_protocol.v1.functions_pb2 import Tree


class Entry(NamedTuple):
    """What a job has kept of one step."""

    step: int  # how many steps were done, so the first is 1
    time: float | None  # in seconds since 1970; None if stored format 1 kept the entry
    result: Any
    evaluation: Any = None


class History(NamedTuple):
    header: pb.JobResults
    entries: list[Entry]

    @classmethod
    def read(cls, responses: Iterator[pb.JobResults]) -> "History":
        header = transfers.header_of(responses)
        data = transfers.download_bytes("a job's results", header.nbytes, header, responses)
        result, evaluation = _Nesting(header.results), _Nesting(header.evaluations)
        entries: list[Entry] = []
        for heading, outputs in _entries(data):
            if heading.is_evaluation:
                entries[-1] = entries[-1]._replace(evaluation=evaluation.of(outputs))
            else:  # Entries without a step are the first of their log, and come with all of it.
                step = heading.step or min((len(entries) + 1) * header.every, header.job.steps)
                entries.append(Entry(step, heading.time or None, result.of(outputs)))
        return cls(header, entries)

    def after(self, step: int) -> list[Entry]:
        """Leave out a step that awaits its evaluation, since a follower would not ask again."""
        job = self.header.job
        is_awaiting = job.is_evaluation_due and job.status == pb.Job.STATUS_RUNNING
        return [x for x in self.entries if step < x.step <= job.steps_done - is_awaiting]

    def results(self) -> list[Any]:
        """Leave out the steps that were kept only for their evaluations."""
        job, every = self.header.job, self.header.every
        last = job.steps_done if job.stopped_early else job.steps
        return [x.result for x in self.entries if x.step % every == 0 or x.step == last]


class _Nesting:
    def __init__(self, tree: Tree) -> None:
        self._leaves, self._structure = trees.flatten(decode_tree(tree))

    def of(self, outputs: list[np.ndarray]) -> Any:
        arrays = iter(outputs)
        leaves = (next(arrays) if isinstance(x, Tree) else x for x in self._leaves)
        return trees.unflatten(self._structure, leaves)


def _entries(data: memoryview) -> Iterator[tuple[pb.StepOutputs, list[np.ndarray]]]:
    def take(nbytes: int) -> memoryview:
        nonlocal data
        taken, data = data[:nbytes], data[nbytes:]
        return taken

    previous, specs = pb.StepOutputs(), list[wire.TensorSpec]()
    while data:
        heading = pb.StepOutputs.FromString(bytes(take(int.from_bytes(take(4), "little"))))
        if heading.outputs != previous.outputs:  # Most jobs have the same specs at every step.
            previous, specs = heading, list(map(wire.decode_spec, heading.outputs))
        arrays = [np.frombuffer(take(s.nbytes), s.dtype).reshape(s.shape).copy() for s in specs]
        yield heading, arrays
