"""Programs: lists of primitives, as plain, hashable data.

docs/architecture.md lists the primitives with their parameters.
"""

import math
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]

ARGUMENTS = frozenset({"feed", "load"})  # the primitives that stand for a program's arguments
VIEWS = frozenset({"reshape", "transpose", "broadcast", "slice", "windows"})  # need only strides
# The results of these primitives may share memory with their first operand.
ALIASING = VIEWS | {"guard", "scatter_in_place"}


class Spec(NamedTuple):
    """A tensor's dtype and shape."""

    dtype: np.dtype
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


# A primitive with several results has this spec, and their specs as its parameter `results`. Its
# only users are "result" instructions, each of which picks the one at its parameter `index`.
SEVERAL = Spec(np.dtype(np.float32), ())


class Convolution(NamedTuple):
    """The geometry that a convolution shares with its two gradients. No extent in it is 0."""

    input: Shape  # (batch, channels, *space)
    weight: Shape  # (filters, channels / groups, *window)
    output: Shape  # (batch, filters, *positions)
    strides: Shape
    padding: Shape  # the same before and after each axis
    dilations: Shape

    @property
    def groups(self) -> int:
        return self.input[1] // self.weight[1]

    @property
    def window(self) -> Shape:
        return self.weight[2:]

    @property
    def multiplications(self) -> int:
        return math.prod(self.output) * math.prod(self.weight[1:])


class Instruction(NamedTuple):
    """One primitive, applied to the results of the earlier instructions at `operands`."""

    primitive: str
    operands: tuple[int, ...]
    params: tuple[tuple[str, Any], ...]
    spec: Spec
    origin: str = ""  # the operator and the user's line that it came from

    def param(self, name: str) -> Any:
        return dict(self.params)[name]

    @property
    def results(self) -> tuple[Spec, ...]:
        """The specs of its results if it has several, and otherwise ()."""
        return dict(self.params).get("results", ())

    @property
    def in_place(self) -> tuple[int, ...]:
        """The parts of a loop's state that stay in their operand's memory, and so overwrite it."""
        return dict(self.params).get("in_place", ())


class Program(NamedTuple):
    """Instructions in order, and which of their results leave the program.

    Data comes in through three primitives: "feed" (an argument in host memory), "load" (an
    argument on the device), each with its `index` among the arguments, and "constant".
    """

    instructions: tuple[Instruction, ...]
    stores: tuple[int, ...]  # results that stay on the device
    fetches: tuple[int, ...]  # results that go to the host
    tf32: bool = False
    # For each store, the index of the argument whose memory it may overwrite, or None.
    overwrites: tuple[int | None, ...] = ()

    def with_bodies(self) -> Iterator["Program"]:
        """Yield this program, and the body of each loop in it, at any depth."""
        yield self
        for instruction in self.instructions:
            if instruction.primitive == "loop":
                yield from instruction.param("body").with_bodies()

    def last_uses(self) -> list[int]:
        """Return, for each result, the position of the last instruction that needs it."""
        last = list(range(len(self.instructions)))
        for position, instruction in enumerate(self.instructions):
            for operand in instruction.operands:
                last[operand] = position
        writes = (i for i in self.instructions if i.primitive == "scatter_in_place")
        # A write's indices and what it has overwritten are kept, in case it has to be undone.
        undo_log = [operand for write in writes for operand in write.operands[1::2]]
        for result in (*self.stores, *self.fetches, *undo_log):
            last[result] = len(self.instructions)
        return last

    def chains(
        self,
        primitive: str = "scatter_in_place",
        written: Callable[[Instruction], Container[int]] = lambda loop: loop.in_place,
    ) -> dict[int, list[int]]:
        """Return the stores that only writes and reshapes set apart from their argument.

        A write is this primitive, or a loop's result for one of the `written` parts of its state.
        Each store's number comes with the positions that lead from the argument's "load" to it.
        """
        chains = {}
        for number, argument in enumerate(self.overwrites):
            chain, has_write = [self.stores[number]], False
            while (first := self.instructions[chain[-1]]).operands:
                source = self.instructions[first.operands[0]]
                if first.primitive in (primitive, "reshape"):
                    chain.append(first.operands[0])
                elif source.primitive == "loop" and first.param("index") in written(source):
                    chain.append(source.operands[first.param("index")])
                else:
                    break
                has_write |= first.primitive != "reshape"
            is_argument = first.primitive == "load" and first.param("index") == argument
            if has_write and is_argument and first.spec == self.instructions[chain[0]].spec:
                chains[number] = chain[::-1]
        return chains
