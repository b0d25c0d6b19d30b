"""When each of a program's arrays dies, how much memory that takes, and which may be reused."""

from outboard_kernels.cpu.scratch import scratch_bytes
from outboard_kernels.program import Program, Shape

# Their results may share memory with their first operand.
_VIEWS = frozenset({"reshape", "transpose", "broadcast", "slice", "windows", "guard"})
_ARGUMENTS = frozenset({"feed", "load", "constant"})
# Their results are row-major whatever their operands are, or may not be although those are.
_ROW_MAJOR = frozenset({"matmul", "gather", "scatter", "argsort"})
_REARRANGING = frozenset({"transpose", "slice", "windows", "conv", "conv_input_gradient"})
# The temporaries of kernels on arrays below this size are not worth the time to estimate them.
_NEGLIGIBLE_BYTES = 1 << 14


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
        """The most memory that the program's arrays and its kernels take at one time."""
        instructions, stores = self._instructions, set(self._program.stores)
        nbytes = [instruction.spec.nbytes for instruction in instructions]
        row_major = self._row_major()
        sizes = [
            size if position in stores or self._allocates(position, row_major) else 0
            for position, size in enumerate(nbytes)
        ]
        peak = held = 0
        ends = [self._memory_last_uses[base] for base in self._bases]
        for position, released in enumerate(_by_position(ends)[:-1]):
            primitive, operands = instructions[position][:2]
            held += sizes[position]
            scratch = 0
            if primitive in ("broadcast", "windows"):
                # A view takes no memory, but one larger than memory would take an age to read.
                peak = max(peak, nbytes[position])
            elif max(map(nbytes.__getitem__, (position, *operands))) >= _NEGLIGIBLE_BYTES or (
                primitive.startswith("conv")  # whose padding may be far larger than its operands
            ):
                specs = [instructions[operand].spec for operand in operands]
                are_row_major = all(row_major[operand] for operand in operands)
                scratch = scratch_bytes(instructions[position], specs, are_row_major)
            peak = max(peak, held + scratch)
            held -= sum(map(sizes.__getitem__, released))
        # At the end, each store that is not row-major gives way to a copy that is.
        rearranged = (nbytes[i] for i in stores if not row_major[i] and self._bases[i] == i)
        return max(peak, held + max(rearranged, default=0))

    def _row_major(self) -> list[bool]:
        """For each result, whether it is sure to be row-major. NumPy hands on most layouts."""
        row_major: list[bool] = []
        in_order: list[bool] = []  # row-major, or a broadcast of such, which sets no layout
        for primitive, operands, *_ in self._instructions:
            is_in_order = primitive in _ROW_MAJOR or (
                primitive not in _REARRANGING and all(map(in_order.__getitem__, operands))
            )
            in_order.append(is_in_order)
            is_view = primitive in _VIEWS
            row_major.append(
                is_in_order and primitive != "broadcast" and (not is_view or row_major[operands[0]])
            )
        return row_major

    def _allocates(self, position: int, row_major: list[bool]) -> bool:
        instruction = self._instructions[position]
        if instruction.primitive != "reshape":
            return instruction.primitive not in _VIEWS and instruction.primitive not in _ARGUMENTS
        (operand,) = instruction.operands
        before, after = self._instructions[operand].spec.shape, instruction.spec.shape
        return not row_major[operand] and _without_ones(before) != _without_ones(after)


def _without_ones(shape: Shape) -> list[int]:
    return [extent for extent in shape if extent != 1]


def _by_position(last_uses: list[int]) -> list[list[int]]:
    released: list[list[int]] = [[] for _ in range(len(last_uses) + 1)]
    for result, position in enumerate(last_uses):
        released[position].append(result)
    return released
