"""The `Backend` for the CPU, whose tensors are NumPy's arrays."""

from collections.abc import Callable

import numpy as np

from outboard_kernels.backend import Buffer, Format, Requester
from outboard_kernels.cpu.executable import CpuExecutable
from outboard_kernels.cpu.kernels import is_arithmetic
from outboard_kernels.cpu.memory import keep_free_memory, return_free_memory, total_bytes
from outboard_kernels.cpu.templates import CpuTemplateCompiler
from outboard_kernels.dtypes import computed_in
from outboard_kernels.program import Program, Shape, Spec
from outboard_kernels.templates import Template


class CpuBackend:
    name = "cpu"
    has_own_memory = False
    description = f"NumPy {np.__version__}"

    def __init__(self) -> None:
        keep_free_memory()
        self.on_fatal_error: Callable[[Exception], None] = lambda error: None

    def empty_feed(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return np.empty(shape, dtype)

    def upload(self, array: np.ndarray, replaced: Buffer | None = None) -> Buffer:
        return Buffer(Spec(array.dtype, array.shape), array)

    def download(self, buffer: Buffer) -> np.ndarray:
        return buffer.memory

    def compile(self, program: Program, requester: Requester) -> CpuExecutable:
        with requester.waiting():
            return CpuExecutable(program, requester.yield_point)

    def compiler_for(self, template: Template) -> CpuTemplateCompiler:
        return CpuTemplateCompiler(template)

    def preferred_format(self, primitive: str, operand: Spec, tf32: bool) -> Format:
        return Format(computed_in(operand.dtype) if is_arithmetic(primitive) else operand.dtype)

    def limit_memory(self, nbytes: int | None) -> int:
        return nbytes or total_bytes()

    def trim(self) -> None:
        return_free_memory()
