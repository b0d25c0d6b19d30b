"""A GPU that computes anything wrongly is refused, with the name of the part that failed."""

import re
from importlib import resources

import numpy as np
import pytest

from outboard_kernels import dtypes
from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.backend import CudaBackend
from outboard_kernels.cuda.c_syntax import C_TEMPLATES, c_type
from outboard_kernels.cuda.cards import require_supported
from outboard_kernels.cuda.compiling.compiler import Compiler
from outboard_kernels.cuda.plan import ConvolutionProblem
from outboard_protocol.errors import DeviceError
from outboard_server.commands.doctor.planning import every_kind_of_kernel
from outboard_server.execution.opening import usable_backends
from outboard_server.execution.selftest.checking import failures_of
from outboard_server.execution.selftest.samples import samples
from support import host_gpu


def test_a_sound_gpu_passes(driver):
    assert list(failures_of(CudaBackend(driver))) == []


def test_it_has_every_kind_of_kernel():
    sources = "\n".join(every_kind_of_kernel())
    files = (resources.files("outboard_kernels.cuda") / "source").iterdir()
    assert not [f.name for f in files if f.name.endswith(".cu") and f.read_text() not in sources]
    primitives = {i.primitive for sample in samples() for i in sample.program.instructions}
    assert not C_TEMPLATES.keys() - primitives
    conversions = [f"convert<{c_type(d)}>" for d in dtypes.FLOATS | dtypes.INTEGERS | {dtypes.BOOL}]
    others = ["Rows<", "Columns<", "Index = i32", "Index = i64;\n  with_vectors", "draw<", "count<"]
    assert not [text for text in [*conversions, *others] if text not in sources]


def miscompiling(old, new):
    def spoil(driver):
        sound = driver.compiler

        class Miscompiler(Compiler):
            def compile(self, sources, requester):
                altered = {source: source.replace(old, new, 1) for source in sources}
                binaries = sound.compile(altered.values(), requester)
                return {source: binaries[altered[source]] for source in altered}

        driver.compiler = Miscompiler(host_gpu.WORKER)
        driver.compiler.plan = sound.plan

    return spoil


def rounding_products(dtype):
    def spoil(driver):
        gemm = driver.gemm

        def round_off(address, count):
            product = host_gpu.at(address, dtype, count)
            product[:] = product.astype(dtypes.BFLOAT16)

        def imprecise(step, addresses):
            gemm(step, addresses)
            if step.dtype == dtype:
                driver._enqueue(round_off, addresses[2], step.batch * step.m * step.n)

        driver.gemm = imprecise

    return spoil


def without_half_convolutions(driver):
    engines = driver.engines

    def spoiled(problem):
        is_lazy = isinstance(problem, ConvolutionProblem) and problem.channels_last
        return (e._replace(launch=lambda *_: None) if is_lazy else e for e in engines(problem))

    driver.engines = spoiled


def replaying_nothing(driver):
    driver.capture = lambda enqueue: lambda: None


def refusing_to_capture(driver):
    def refuse(enqueue):
        raise DeviceFailed("operation not permitted when stream is capturing")

    driver.capture = refuse


FAULTS = [
    (
        miscompiling("Accumulator<Add<f32>", "Accumulator<Maximum<f32>"),
        "reductions of rows: in divide, ",
    ),
    (miscompiling("(erf(", "(tanh("), "fused kernels in float32: in erf, "),
    (miscompiling("atomicAdd(address, update)", "*address = update"), "gather and scatter: "),
    (miscompiling("draw<W>(p3, ", "draw<W>(p3, 4 + "), "random bits: "),
    (miscompiling(") return;", " && false) return;"), "updates in place, and guards: "),
    (rounding_products(dtypes.FLOAT32), "cuBLAS in float32: in matmul, "),
    (rounding_products(dtypes.FLOAT64), "cuBLAS in float64: in matmul, "),
    (without_half_convolutions, "cuDNN in TF32: cuDNN has no engine that gives the right result"),
    (replaying_nothing, "capture and replay, with fused kernels in float32: "),
    (refusing_to_capture, "capture and replay, with fused kernels in float32: "),
]


@pytest.mark.parametrize(("spoil", "part"), FAULTS, ids=[part.split(":")[0] for _, part in FAULTS])
def test_a_faulty_gpu_is_refused(emulated, spoil, part):
    spoil(emulated)
    with pytest.raises(DeviceError, match=re.escape(f"cuda:0: it failed the self-test of {part}")):
        usable_backends({"cuda:0": lambda: emulated})


def test_a_gpu_that_cannot_be_used_does_not_disable_the_others(emulated, caplog):
    def full():
        raise MemoryError("out of memory")

    gpus = {
        "cuda:0": lambda: emulated,
        "cuda:1": lambda: require_supported("V100", 70),
        "cuda:2": full,
    }
    (backend,) = usable_backends(gpus)
    np.testing.assert_array_equal(backend.download(backend.upload(np.arange(3))), [0, 1, 2])
    assert caplog.messages == [
        "a GPU is not used: cuda:1: V100 has compute capability 7.0, and Outboard needs 7.5 or "
        "more: a T4, an RTX 20 or a later card",
        "a GPU is not used: cuda:2: out of memory",
    ]
