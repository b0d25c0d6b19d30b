"""Credits each kernel's time and memory to the operators that it computes."""

from collections import Counter

from outboard_kernels.backend import Timing
from outboard_kernels.program import Instruction, Program
from outboard_protocol.v1.profile_pb2 import StepProfile
from outboard_server.compiler.graph.origins import split_origin

_BYTES_PER_OPERATOR = 300  # beside its name


class Operators:
    """Fills in a profile's `operators`, and estimates how much memory they take."""

    def __init__(self, profile: StepProfile) -> None:
        self.nbytes = 0
        self._operators = profile.operators
        self._numbers: dict[str, int] = {}  # by origin

    def credit(self, program: Program, timing: Timing) -> list[int]:
        """Share a kernel's time among its operators, and return their numbers in the profile."""
        for loop in timing.within:
            program = program.instructions[loop].param("body")
        instructions = (program.instructions[position] for position in sorted(timing.positions))
        parts = [(i.origin, _work(program, i)) for i in instructions if i.origin]
        parts = parts or [(timing.kind, 1)]
        shares: Counter[int] = Counter()
        for origin, work in parts:
            shares[self._number(origin)] += work
        total = shares.total()
        for number, share in shares.items():
            operator = self._operators[number]
            operator.seconds += timing.seconds * share / total
            operator.kernels += timing.calls
            operator.fused |= len(shares) > 1
            operator.live_bytes = max(operator.live_bytes, timing.live_bytes)
        last_origin, _ = parts[-1]
        self._operators[self._numbers[last_origin]].written_bytes += timing.nbytes
        return list(shares)

    def _number(self, origin: str) -> int:
        if origin not in self._numbers:
            self._numbers[origin] = len(self._operators)
            name, source = split_origin(origin)
            self._operators.add(name=name, source=source)
            self.nbytes += _BYTES_PER_OPERATOR + len(origin.encode())
        return self._numbers[origin]


def _work(program: Program, instruction: Instruction) -> int:
    """Estimate an instruction's work in products or elements, as its weight in a fused kernel."""
    operands = [program.instructions[operand].spec for operand in instruction.operands]
    if instruction.primitive == "matmul":
        work = instruction.spec.size * operands[0].shape[-1]
    elif instruction.primitive.startswith("conv"):
        work = instruction.param("conv").multiplications
    elif instruction.primitive == "reduce":
        work = operands[0].size
    else:
        work = instruction.spec.size
    return max(work, 1)
