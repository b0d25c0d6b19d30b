"""The `Backend` for one GPU: it moves tensors, and compiles programs into executables."""

from collections.abc import Callable

import numpy as np

from outboard_kernels.backend import Buffer, Format, Requester
from outboard_kernels.cpu.memory import require_host_memory
from outboard_kernels.cuda.context import Context
from outboard_kernels.cuda.convolutions import wants_channels_last
from outboard_kernels.cuda.driver import Driver
from outboard_kernels.cuda.executable import CudaExecutable
from outboard_kernels.cuda.pinned import PinnedPool
from outboard_kernels.cuda.templates import CudaTemplateCompiler
from outboard_kernels.cuda.tuning import Tuner
from outboard_kernels.cuda.views import channels_last
from outboard_kernels.program import Program, Shape, Spec
from outboard_kernels.templates import Template

_PINNED_BYTES = 256 << 20


class CudaBackend:
    has_own_memory = True

    def __init__(self, driver: Driver, optimize: bool = True) -> None:
        self.name = driver.name
        self.description = driver.description
        self.on_fatal_error: Callable[[Exception], None] = lambda error: None
        self._driver = driver
        self._optimize = optimize
        self._context = Context(driver, lambda error: self.on_fatal_error(error))
        self._tuner = Tuner(self._context)
        with self._context.exclusive():
            self._pinned = PinnedPool(driver.pinned(_PINNED_BYTES))

    def empty_feed(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return self._pinned.empty(Spec(dtype, shape))

    def upload(self, array: np.ndarray, replaced: Buffer | None = None) -> Buffer:
        with self._context.exclusive():
            buffer = self._context.buffer(Spec(array.dtype, array.shape), replaced)
            self._driver.write(buffer.memory.ptr, array)
            self._driver.synchronize()
        return buffer

    def download(self, buffer: Buffer) -> np.ndarray:
        require_host_memory(buffer.spec.nbytes)
        array = np.empty(buffer.spec.shape, buffer.spec.dtype)
        with self._context.exclusive():
            self._driver.read(buffer.memory.ptr, array)
            self._driver.synchronize()
        return array

    def compile(self, program: Program, requester: Requester) -> CudaExecutable:
        return self.compiler_for(Template(program, ()))(program, (), requester)

    def compiler_for(self, template: Template) -> CudaTemplateCompiler:
        return CudaTemplateCompiler(template, self._context, self._tuner, self._optimize)

    def preferred_format(self, primitive: str, operand: Spec, tf32: bool) -> Format:
        if primitive.startswith("conv") and wants_channels_last(operand.dtype, tf32):
            return Format(operand.dtype, channels_last(len(operand.shape)))
        return Format(operand.dtype)

    def limit_memory(self, nbytes: int | None) -> int:
        with self._context.exclusive():
            return self._driver.limit_memory(nbytes)

    def trim(self) -> None:
        self._driver.compiler.trim()
        with self._context.exclusive():
            self._driver.synchronize()
            self._context.trim()
