"""The `Backend` for one GPU: it moves tensors, and compiles programs into executables."""

from collections.abc import Callable

import numpy as np

from outboard_kernels.backend import Buffer, Form, Requester, TemplateCompiler
from outboard_kernels.cpu.memory import require_host_memory
from outboard_kernels.cuda.context import Context
from outboard_kernels.cuda.convolutions import wants_channels_last
from outboard_kernels.cuda.driver import Driver
from outboard_kernels.cuda.executable import CudaExecutable, kernel_sources
from outboard_kernels.cuda.plan import Plan, Repeat
from outboard_kernels.cuda.staging import Staging
from outboard_kernels.cuda.tuning import Tuner, plan_with_engines
from outboard_kernels.cuda.views import channels_last
from outboard_kernels.program import Program, Shape, Spec
from outboard_kernels.templates import Template

_STAGING_BYTES = 256 << 20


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
            self._staging = Staging(driver.pinned(_STAGING_BYTES))

    def empty_feed(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return self._staging.empty(Spec(dtype, shape))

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
        compiler = self._driver.compiler
        plan, engines = plan_with_engines(
            lambda unsupported: compiler.plan(program, unsupported, self._optimize, requester),
            lambda problem: self._tuner.engine_for(problem, requester),
        )
        binaries = compiler.compile(kernel_sources(plan), requester)
        # A run would load the kernels too, but all at once, with no yield point in between.
        for binary in binaries.values():
            requester.yield_point()
            with self._context.exclusive():
                self._context.modules.load([binary])
        constants = _gather_constants(program, plan)
        return CudaExecutable(self._context, plan, binaries, engines, constants)

    def compiler_for(self, template: Template) -> TemplateCompiler:
        return lambda program, sizes, requester: self.compile(program, requester)

    def preferred_form(self, primitive: str, operand: Spec, tf32: bool) -> Form:
        if primitive.startswith("conv") and wants_channels_last(operand.dtype, tf32):
            return Form(operand.dtype, channels_last(len(operand.shape)))
        return Form(operand.dtype)

    def limit_memory(self, nbytes: int | None) -> int:
        with self._context.exclusive():
            return self._driver.limit_memory(nbytes)

    def trim(self) -> None:
        self._driver.compiler.trim()
        with self._context.exclusive():
            self._driver.synchronize()
            self._context.trim()


def _gather_constants(program: Program, plan: Plan) -> np.ndarray | None:
    if not plan.constants_bytes:
        return None
    require_host_memory(plan.constants_bytes)
    block = np.zeros(plan.constants_bytes, np.uint8)
    _place_constants(program, plan, block)
    return block


def _place_constants(program: Program, plan: Plan, block: np.ndarray) -> None:
    for position, offset in plan.constants.items():
        data = np.frombuffer(program.instructions[position].param("data"), np.uint8)
        block[offset : offset + len(data)] = data
    for command, label in zip(plan.commands, plan.labels, strict=True):
        if isinstance(command, Repeat):
            body = program.instructions[label.positions[0]].param("body")
            _place_constants(body, command.body, block)
