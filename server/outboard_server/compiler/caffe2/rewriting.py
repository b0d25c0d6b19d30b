"""Merges pairs of operators in a net whose names may be assigned many times.

A name's *value* lasts from the operator that writes it to the next one that is sure to. Operators
inside subnets are never merged, but what they read and write is respected.
"""

import bisect
import collections
import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from outboard_protocol import limits
from outboard_protocol.caffe2 import dataflow
from outboard_protocol.caffe2.caffe2_pb2 import NetDef, OperatorDef

CONVOLUTIONS = frozenset({"Conv", "Conv1D", "Conv2D", "Conv3D"})


class Blob(Protocol):
    def read(self) -> np.ndarray: ...


Blobs = Mapping[str, Blob]  # the blobs of the workspace that the net will run in
NewBlobs = dict[str, np.ndarray]  # the blobs that a rewrite adds to that workspace


def argument(op: OperatorDef, name: str, default: Any = None) -> Any:
    """Return an operator's argument as a number, as bytes or as a list of ints."""
    for given in op.arg:
        if given.name == name:
            field = next((field for field in "ifs" if given.HasField(field)), None)
            return getattr(given, field) if field else list(given.ints)
    return default


class Uses(NamedTuple):
    readers: list[int]
    is_final: bool  # whether the value is still there when the net ends


class Rewriter:
    """Edits a net in place. Operators are known by position, and keep theirs until `finish`."""

    def __init__(self, net: NetDef, blobs: Container[str]) -> None:
        self.net = net
        self._blobs = blobs
        self._removed: set[int] = set()
        self._external_outputs = set(net.external_output)
        self._external_inputs = set(net.external_input)
        self._serial = collections.defaultdict[str, Iterator[int]](itertools.count)
        # This lists for each name, in order, the operators that mention it or once did.
        self._mentions = collections.defaultdict[str, list[int]](list)
        self._written: set[str] = set()
        self._carried: set[str] = set()  # These are read first, so they carry over between runs.
        for position, op in enumerate(net.op):
            reads, writes = dataflow.reads(op), dataflow.writes(op)
            self._carried |= (reads | writes if _is_control(op) else reads) - self._written
            self._written |= writes
            for name in reads | writes:
                self._mentions[name].append(position)

    def positions(self, types: Container[str]) -> list[int]:
        """Return where the operators of these types are, if the net may be rewritten at all."""
        if any(op.is_gradient_op for op in self.net.op):
            return []  # The net's gradients refer to the operators as they stand.
        return [position for position, op in enumerate(self.net.op) if op.type in types]

    def is_written(self, name: str) -> bool:
        return name in self._written

    def follower(self, position: int) -> int | None:
        """Return the operator that alone uses this one's only output, as its first input.

        It has one output and the same device, and the two can be run at one place in the net.
        """
        first = self.net.op[position]
        if len(first.output) != 1:
            return None
        (name,) = first.output
        readers, is_final = self._uses(position)
        is_kept = is_final and (name in self._external_outputs or name in self._carried)
        if len(readers) != 1 or is_kept:
            return None
        second = self.net.op[readers[0]]
        if name not in second.input[:1] or name in second.input[1:] or len(second.output) != 1:
            return None
        if first.device_option != second.device_option or second.control_input:
            return None
        return None if self._place(position, readers[0]) is None else readers[0]

    def merge(self, first: int, second: int) -> int:
        """Remove `second`, move its output to `first`, and return where that now is."""
        ops, place = self.net.op, self._place(first, second)
        ops[first].output[0] = ops[second].output[0]
        if place == second:
            ops[second].CopyFrom(ops[first])
        position, removed = (second, first) if place == second else (first, second)
        self._removed.add(removed)
        self._note(position)
        return position

    def rename_output(self, position: int, suffix: str) -> bool:
        """Give the operator's only output a new name, unless something depends on the old one."""
        ops = self.net.op
        (name,) = ops[position].output
        readers, is_final = self._uses(position)
        if is_final and name in self._external_outputs:
            return False
        if any(_is_control(ops[reader]) or ops[reader].control_input for reader in readers):
            return False
        fresh = ops[position].output[0] = self._fresh_name(name, suffix)
        for reader in readers:
            ops[reader].input[:] = [fresh if old == name else old for old in ops[reader].input]
        self._mentions[fresh] = [position, *readers]
        self._written.add(fresh)
        return True

    def rename_input(self, position: int, name: str, suffix: str) -> bool:
        """Apply `rename_output` to the operator whose output this one reads as `name`."""
        ops, mentions = self.net.op, self._mentions[name]
        for index in reversed(range(bisect.bisect_left(mentions, position))):
            earlier = mentions[index]
            if earlier not in self._removed and name in dataflow.writes(ops[earlier]):
                is_plain = len(ops[earlier].output) == 1 and not _is_control(ops[earlier])
                return is_plain and self.rename_output(earlier, suffix)
        return False

    def new_input(self, base: str, suffix: str) -> str:
        name = self._fresh_name(base, suffix)
        if self.net.external_input:  # It goes last, since predictors take inputs by position.
            self.net.external_input.append(name)
        return name

    def finish(self) -> None:
        for position in sorted(self._removed, reverse=True):
            del self.net.op[position]

    def _fresh_name(self, base: str, suffix: str) -> str:
        stem = f"{base[: limits.MAX_NAME_LENGTH - 32]}_{suffix}"
        taken = (self._blobs, self._mentions, self._external_inputs, self._external_outputs)
        names = (f"{stem}{serial or ''}" for serial in self._serial[stem])
        return next(name for name in names if not any(name in known for known in taken))

    def _uses(self, position: int) -> Uses:
        (name,) = self.net.op[position].output
        readers = []
        for later in self._between(name, position, len(self.net.op)):
            op = self.net.op[later]
            if name in dataflow.reads(op) or _is_control(op):  # A branch may leave it unchanged.
                readers.append(later)
            if name in op.output and not _is_control(op):
                return Uses(readers, is_final=False)
        return Uses(readers, is_final=True)

    def _place(self, first: int, second: int) -> int | None:
        """Return `first` if the output may be written early, or `second` if the inputs last."""
        ops = self.net.op
        if next(self._between(ops[second].output[0], first, second), None) is None:
            return first
        for name in dataflow.reads(ops[first]):
            if any(name in dataflow.writes(ops[i]) for i in self._between(name, first, second)):
                return None
        return second

    def _between(self, name: str, start: int, stop: int) -> Iterator[int]:
        """Yield the operators strictly between two positions that mention a name."""
        mentions = self._mentions[name]
        for index in range(bisect.bisect(mentions, start), bisect.bisect_left(mentions, stop)):
            position = mentions[index]
            op = self.net.op[position]
            if position not in self._removed and name in dataflow.reads(op) | dataflow.writes(op):
                yield position

    def _note(self, position: int) -> None:
        op = self.net.op[position]
        for name in dataflow.reads(op) | dataflow.writes(op):
            mentions = self._mentions[name]
            index = bisect.bisect_left(mentions, position)
            if mentions[index : index + 1] != [position]:
                mentions.insert(index, position)


def _is_control(op: OperatorDef) -> bool:
    return next(dataflow.subnets(op), None) is not None
