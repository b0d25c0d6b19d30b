"""Plans: what a GPU does for one program, as plain data with no address in it."""

from typing import Literal, NamedTuple

import numpy as np

from outboard_kernels.program import Convolution, Instruction, Shape, Spec

THREADS = 256  # in every block
WIDTH = 4  # the elements that a thread takes at once, where their layout allows it
ALIGNMENT = 256  # of every region, as of CUDA's own allocations


class Region(NamedTuple):
    """A run of device memory: a temporary, the plan's constants, an argument or a store."""

    space: Literal["scratch", "constants", "load", "store"]
    number: int


class Pointer(NamedTuple):
    region: Region
    offset: int = 0  # in bytes


class Launch(NamedTuple):
    """A kernel of ours. `source` follows the prelude and defines a function named "kernel"."""

    source: str
    blocks: int
    arguments: tuple[Pointer | int, ...]

    @property
    def pointers(self) -> tuple[Pointer, ...]:
        return tuple(argument for argument in self.arguments if isinstance(argument, Pointer))


class Matrices(NamedTuple):
    """An operand of `Gemm` in cuBLAS's terms, which are column-major."""

    transposed: bool
    leading_dimension: int
    batch_stride: int


class Gemm(NamedTuple):
    """cuBLAS's c = a b for a batch of (m, k) and (k, n) matrices; c is dense."""

    pointers: tuple[Pointer, Pointer, Pointer]  # a, b and c
    a: Matrices
    b: Matrices
    m: int
    n: int
    k: int
    batch: int
    dtype: np.dtype
    tf32: bool


class ConvolutionProblem(NamedTuple):
    """All that cuDNN needs to choose an engine. Tensors are dense, with 2 or 3 spatial axes."""

    primitive: str
    geometry: Convolution
    dtype: np.dtype
    tf32: bool
    channels_last: bool  # in all three tensors

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """Of the primitive's operands and its result."""
        x, weight, y = self.geometry[:3]
        return {
            "conv": (x, weight, y),
            "conv_input_gradient": (y, weight, x),
            "conv_weight_gradient": (x, y, weight),
        }[self.primitive]


class Convolve(NamedTuple):
    """A cuDNN call."""

    pointers: tuple[Pointer, Pointer, Pointer]  # the primitive's operands and its result
    problem: ConvolutionProblem


Step = Launch | Gemm | Convolve


class Note(NamedTuple):
    """What a profile says of a step."""

    positions: tuple[int, ...]  # of its instructions
    kind: str
    nbytes: int  # that it writes


class Transfer(NamedTuple):
    """A dense tensor that is copied from or to the host, outside the steps."""

    pointer: Pointer
    spec: Spec


class Layout(NamedTuple):
    """Of the temporaries, in the arena."""

    offsets: tuple[int, ...]  # by region number
    nbytes: int
    live_bytes: tuple[int, ...]  # at each step


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    notes: tuple[Note, ...]  # one for each step
    constants: dict[int, int]  # by the position of each one's instruction, its offset in bytes
    constants_bytes: int
    feeds: dict[int, Transfer]  # by argument index
    fetches: tuple[Transfer, ...]
    stores: tuple[Spec, ...]
    guards: tuple[Instruction, ...]
    status: Transfer | None  # the failed guard's number, from 1, and its element
    layout: Layout


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment
