"""Plans: the commands that a GPU runs for one program, as plain data with no address in it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from outboard_kernels.attention import Scoring
from outboard_kernels.extents import opaque
from outboard_kernels.program import Convolution, Instruction, Shape, Spec

THREADS = 256  # in every block
MAX_BLOCKS = 1 << 18  # Kernels cover the rest with a grid-stride loop.
WIDTH = 4  # the elements of a vector, which a thread loads or stores at once
ALIGNMENT = 256  # of every region, like CUDA's own allocations
_SECONDS_AT_ONCE = 0.1  # A loop's trips are launched for about this long, without a yield point.

# Which of a convolution's input (0), weight (1) and output (2) are the operands and the result.
CONVOLUTION_ROLES = {
    "conv": (0, 1, 2),
    "conv_input_gradient": (2, 1, 0),
    "conv_weight_gradient": (0, 2, 1),
}


class Region(NamedTuple):
    """A block of device memory: a temporary, the plan's constants, an argument or a store.

    A loop's body knows the status of the plan around it as a region of its own.
    """

    space: Literal["scratch", "constants", "load", "store", "status"]
    number: int


class Pointer(NamedTuple):
    region: Region
    offset: int = 0  # in bytes


class Launch(NamedTuple):
    """A launch of one of our kernels. `source` follows the prelude, and defines "kernel"."""

    source: str
    blocks: int
    arguments: tuple[Pointer | int, ...]

    @property
    def pointers(self) -> tuple[Pointer, ...]:
        return tuple(argument for argument in self.arguments if isinstance(argument, Pointer))


class Matrices(NamedTuple):
    """The layout of an operand of `Gemm` in cuBLAS's terms, which are column-major."""

    transposed: bool
    leading_dimension: int
    batch_stride: int


class Gemm(NamedTuple):
    """A problem for cuBLAS: c = a b, for a batch of (m, k) and (k, n) matrices. c is dense."""

    a: Matrices
    b: Matrices
    m: int
    n: int
    k: int
    batch: int
    dtype: np.dtype  # of a and b
    result_dtype: np.dtype  # the same, or float32 for 16-bit operands
    tf32: bool

    @property
    def library(self) -> str:
        return "cuBLAS"


class ConvolutionProblem(NamedTuple):
    """All that cuDNN needs to choose an engine. Tensors are dense, with 2 or 3 spatial axes."""

    primitive: str
    geometry: Convolution
    dtype: np.dtype
    tf32: bool
    channels_last: bool  # in all three tensors

    @property
    def library(self) -> str:
        return "cuDNN"

    @property
    def roles(self) -> tuple[int, int, int]:
        return CONVOLUTION_ROLES[self.primitive]

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of the primitive's two operands and its result."""
        return [self.geometry[:3][role] for role in self.roles]


class AttentionProblem(NamedTuple):
    """Attention for cuDNN, or its gradient, with no operands but queries, keys and values."""

    primitive: str
    scoring: Scoring
    specs: tuple[Spec, ...]  # of the primitive's operands, and then of its results
    strides: tuple[Shape, ...]

    @property
    def library(self) -> str:
        return "cuDNN"

    @property
    def names(self) -> tuple[str, ...]:
        """What each of the tensors is."""
        if self.primitive == "attention":
            return "q", "k", "v", "out", "log_sums"
        return "out", "log_sums", "g", "q", "k", "v", "dq", "dk", "dv"

    @property
    def results(self) -> tuple[str, ...]:
        return self.names[self.names.index("v") + 1 :]


# A problem says what a library should compute, and names that library. It holds no address, so the
# engine that a driver finds for it serves every plan.
Problem = Gemm | ConvolutionProblem | AttentionProblem


class LibraryCall(NamedTuple):
    """A launch of a library's engine for a problem."""

    pointers: tuple[Pointer, ...]  # the operands, and then the results
    problem: Problem


class Cursor(NamedTuple):
    """Where a loop's body finds one of its regions."""

    start: Pointer  # on the first trip
    step: int  # in bytes, from each trip to the next


class Repeat(NamedTuple):
    """A loop, which runs another plan on each trip."""

    body: "Plan"
    arena: Pointer
    loads: tuple[Cursor, ...]
    stores: tuple[Cursor, ...]
    trips: int | None  # the most that it makes
    is_conditional: bool  # whether it ends when the body's first argument is false
    seconds: float  # an estimate for one trip

    @property
    def pointers(self) -> tuple[Pointer, ...]:
        return (self.arena, *(cursor.start for cursor in (*self.loads, *self.stores)))

    @property
    def trips_at_once(self) -> int:
        return max(1, int(_SECONDS_AT_ONCE / self.seconds))

    @property
    def pauses(self) -> bool:
        """Whether the host must step in between trips, to read a condition or to let others run."""
        is_long = self.trips is None or self.trips > self.trips_at_once
        return is_long or self.is_conditional or self.body.pauses


Command = Launch | LibraryCall | Repeat  # one unit of work on the CUDA stream


class Label(NamedTuple):
    """How a profile labels a command."""

    positions: tuple[int, ...]  # of its instructions
    kind: str
    nbytes: int  # that it writes


class Transfer(NamedTuple):
    """A dense tensor that is copied from the host before the commands, or to it after them."""

    pointer: Pointer
    spec: Spec


# For the copies in, each command, and the copies out: the scratch regions whose first use that is,
# and those whose last.
Lifetimes = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


class Temporaries(NamedTuple):
    sizes: tuple[int, ...]  # of the scratch regions, by number
    lifetimes: Lifetimes


class Layout(NamedTuple):
    """Where the temporaries lie in the scratch arena."""

    offsets: tuple[int, ...]  # by region number
    nbytes: int
    live_bytes: tuple[int, ...]  # during each command


class Undo(NamedTuple):
    """A launch that puts back what one command has overwritten in an argument."""

    command: int  # that command's number
    launch: Launch


class Plan(NamedTuple):
    commands: tuple[Command, ...]
    labels: tuple[Label, ...]  # one for each command
    constants: dict[int, int]  # offsets in bytes, by the position of each one's instruction
    constants_bytes: int
    feeds: dict[int, Transfer]  # by argument index
    fetches: tuple[Transfer, ...]
    stores: tuple[Spec, ...]
    guards: tuple[Instruction, ...]
    status: Transfer | None  # the failed guard's number, from 1, and its element
    temporaries: Temporaries
    layout: Layout
    in_place: dict[int, int]  # for each store that is written through an argument, that one's index
    undo_log: tuple[Undo, ...]

    @property
    def problems(self) -> list[Problem]:
        """What the plan asks of libraries, each thing once."""
        calls = (command for command in self.all_commands() if isinstance(command, LibraryCall))
        return list(dict.fromkeys(call.problem for call in calls))

    @property
    def pauses(self) -> bool:
        return any(isinstance(command, Repeat) and command.pauses for command in self.commands)

    def all_commands(self) -> Iterator[Command]:
        """Yield the plan's commands, and those of its loops' bodies."""
        for command in self.commands:
            yield command
            if isinstance(command, Repeat):
                yield from command.body.all_commands()


@opaque
def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment


@opaque
def is_aligned(offset: int, alignment: int) -> bool:
    return offset % alignment == 0
