"""When each of a program's arrays dies, how much memory that takes, and which may be reused."""

from outboard_kernels.cpu import convolution
from outboard_kernels.dtypes import FLOAT64, FLOATS, computed_in
from outboard_kernels.program import Instruction, Program

# Their results may share memory with their first operand.
_VIEWS = frozenset({"reshape", "transpose", "broadcast", "slice", "windows", "guard"})
_ARGUMENTS = frozenset({"feed", "load", "constant"})


class Lifetimes:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._instructions = program.instructions
        last_uses = program.last_uses()
        self.released = _by_position(last_uses)

        self._bases = list(range(len(last_uses)))  # whose memory each result lies in
        self._memory_last_uses = last_uses.copy()
        self._is_whole = [i.primitive not in _ARGUMENTS for i in self._instructions]
        for position, instruction in enumerate(self._instructions):
            if instruction.primitive in _VIEWS:
                operand = instruction.operands[0]
                self._bases[position] = base = self._bases[operand]
                self._memory_last_uses[base] = max(
                    self._memory_last_uses[base], last_uses[position]
                )
                is_permutation = instruction.primitive in ("reshape", "transpose")
                self._is_whole[position] = is_permutation and self._is_whole[operand]

    def spare_operand(self, position: int) -> int | None:
        """An operand that is ours, dies here, and has the result's spec."""
        instruction = self._instructions[position]
        for operand in instruction.operands:
            dies = self._memory_last_uses[self._bases[operand]] == position
            if (
                dies
                and self._is_whole[operand]
                and self._instructions[operand].spec == instruction.spec
            ):
                return operand
        return None

    def peak_bytes(self) -> int:
        """The most memory that the program's own arrays take at one time, near enough."""
        stores = set(self._program.stores)
        sizes = [
            self._allocated(position, position in stores) for position in range(len(self._bases))
        ]
        # A view takes no memory, but one larger than memory would take an age to read.
        views = (
            i.spec.nbytes for i in self._instructions if i.primitive in ("broadcast", "windows")
        )
        peak, held = max(views, default=0), 0
        ends = [self._memory_last_uses[base] for base in self._bases]
        for position, released in enumerate(_by_position(ends)[:-1]):
            held += sizes[position]
            peak = max(peak, held + _scratch_bytes(self._instructions[position]))
            held -= sum(sizes[result] for result in released)
        return peak

    def _allocated(self, position: int, is_stored: bool) -> int:
        instruction = self._instructions[position]
        if instruction.primitive == "reshape":  # it copies what is not row-major
            is_free = self._instructions[instruction.operands[0]].primitive not in _VIEWS
        else:
            is_free = instruction.primitive in _VIEWS | _ARGUMENTS
        return 0 if is_free and not is_stored else instruction.spec.nbytes


def _scratch_bytes(instruction: Instruction) -> int:
    if instruction.primitive == "cumsum" and instruction.spec.dtype in FLOATS - {FLOAT64}:
        return 2 * instruction.spec.size * FLOAT64.itemsize  # the terms and the sums, widened
    if not instruction.primitive.startswith("conv"):
        return 0
    itemsize = computed_in(instruction.spec.dtype).itemsize
    return convolution.scratch_bytes(instruction.param("conv"), itemsize)


def _by_position(last_uses: list[int]) -> list[list[int]]:
    released: list[list[int]] = [[] for _ in range(len(last_uses) + 1)]
    for result, position in enumerate(last_uses):
        released[position].append(result)
    return released
