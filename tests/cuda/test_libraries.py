"""The real CuPy, cuBLAS and cuDNN, as far as they go without a GPU.

scripts/test-cuda-libraries runs these with each CUDA extra. Elsewhere they are skipped.
"""

import pytest

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.convolutions import candidate_problems
from outboard_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32
from outboard_kernels.program import Convolution
from support import servers

pytest.importorskip("nvmath")
cudnn = pytest.importorskip("outboard_kernels.cuda.cudnn")
front_end = cudnn.cudnn

PRIMITIVES = ["conv", "conv_input_gradient", "conv_weight_gradient"]
GEOMETRIES = {
    "ResNet's stem": ((32, 3, 224, 224), (64, 3, 7, 7), (32, 64, 112, 112), (2, 2), (3, 3), (1, 1)),
    "pointwise": ((32, 512, 7, 7), (2048, 512, 1, 1), (32, 2048, 7, 7), (1, 1), (0, 0), (1, 1)),
    "the demo's": ((64, 1, 8, 8), (16, 1, 3, 3), (64, 16, 8, 8), (1, 1), (1, 1), (1, 1)),
    "depthwise": ((8, 32, 28, 28), (32, 1, 3, 3), (8, 32, 28, 28), (1, 1), (1, 1), (1, 1)),
    "dilated, 1-D": ((4, 16, 100), (24, 16, 3), (4, 24, 100), (1,), (4,), (4,)),
    "3-D": ((2, 8, 9, 9, 9), (8, 8, 3, 3, 3), (2, 8, 7, 7, 7), (1, 1, 1), (0, 0, 0), (1, 1, 1)),
}


def problems(name, primitive="conv", dtype=FLOAT32, tf32=False):
    return candidate_problems(primitive, Convolution(*GEOMETRIES[name]), dtype, tf32, True)


def has_engine(library, problem):
    try:
        return next(library.engines(problem), None) is not None
    except DeviceFailed:
        return False


@pytest.mark.parametrize("capability", [75, 86, 90])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_common_convolutions_have_an_engine_in_every_precision(capability, name):
    library = cudnn.Cudnn.without_gpu(capability)
    for primitive in PRIMITIVES:
        for precision in [(FLOAT32, False), (FLOAT32, True), (FLOAT16, False), (BFLOAT16, False)]:
            candidates = problems(name, primitive, *precision)
            assert any(has_engine(library, problem) for problem in candidates), candidates


def test_an_engine_has_the_same_name_at_another_batch_size():
    library, (problem,) = cudnn.Cudnn.without_gpu(90), problems("pointwise")
    conv = problem.geometry
    other = conv._replace(input=(33, *conv.input[1:]), output=(33, *conv.output[1:]))
    names = [engine.name for engine in library.engines(problem._replace(geometry=other))]
    assert len(set(names)) > 1
    assert next(library.engines(problem)).name in names


def test_turing_needs_bfloat16_widened():
    library = cudnn.Cudnn.without_gpu(75)
    assert [has_engine(library, p) for p in problems("pointwise", dtype=BFLOAT16)] == [False, True]


@pytest.mark.parametrize("tf32", [False, True])
def test_engines_that_round_their_inputs_are_never_used(monkeypatch, tf32):
    deselect, excluded = front_end.pygraph.deselect_numeric_notes, []
    monkeypatch.setattr(
        front_end.pygraph,
        "deselect_numeric_notes",
        lambda graph, notes: excluded.extend(notes) or deselect(graph, notes),
    )
    assert has_engine(cudnn.Cudnn.without_gpu(90), problems("pointwise", tf32=tf32)[0])
    assert front_end.numerical_note.DOWN_CONVERT_INPUTS in excluded
    assert (front_end.numerical_note.TENSOR_CORE in excluded) != tf32


@pytest.mark.parametrize(
    ("raised", "ours"),
    [
        (front_end.cudnnGraphNotSupportedError("no engine"), DeviceFailed),
        (RuntimeError("CUDNN_STATUS_BAD_PARAM"), DeviceFailed),
        (ValueError("a stride is not set"), DeviceFailed),
        (RuntimeError("CUDNN_STATUS_ALLOC_FAILED"), MemoryError),
        (RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), MemoryError),
    ],
)
def test_cudnns_errors_become_ours(monkeypatch, raised, ours):
    def fail(*_):
        raise raised

    monkeypatch.setattr(front_end.pygraph, "check_support", fail)
    with pytest.raises(ours, match=str(raised)):
        next(cudnn.Cudnn.without_gpu(90).engines(problems("pointwise")[0]))


def test_the_reason_is_given_if_no_engine_can_be_built(monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED")

    monkeypatch.setattr(front_end.pygraph, "build_plan_at_index", fail)
    with pytest.raises(DeviceFailed, match="SUBLIBRARY_LOADING_FAILED"):
        next(cudnn.Cudnn.without_gpu(90).engines(problems("pointwise")[0]))


@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_a_launch_gets_as_far_as_cudnn(primitive):
    library = cudnn.Cudnn.without_gpu(90)
    engine = next(library.engines(problems("pointwise", primitive)[0]))
    library._device = {"handle": 0}
    with pytest.raises(DeviceFailed, match="CUDNN_STATUS_BAD_PARAM"):
        engine.launch([256, 512, 768], 1024)


# With a driver that only tells its version, the bindings take each call as far as the library.
CALLS_WITHOUT_A_HANDLE = """
import pytest
from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda import cublas, cupy_driver, planner
from outboard_kernels.cuda.allocator import Block
from outboard_kernels.cuda.plan import Gemm
from outboard_server.execution.selftest.samples import samples

with pytest.raises(DeviceFailed, match="cudaError"):
    cupy_driver.CupyDriver(0, None)

def out_of_memory():
    raise cublas.cublas.cuBLASError(cublas.cublas.Status.ALLOC_FAILED)

cublas.cublas.create = out_of_memory
with pytest.raises(MemoryError, match="ALLOC_FAILED"):
    cublas.Cublas(0, None)

def past_the_refusal(call):
    def attempt(*arguments):
        with pytest.raises(cublas.cublas.cuBLASError, match="NOT_INITIALIZED"):
            call(*arguments)
    return attempt

cublas.cublas.create = lambda: 0
for name in ("set_stream", "set_workspace", "set_math_mode"):
    setattr(cublas.cublas, name, past_the_refusal(getattr(cublas.cublas, name)))
library = cublas.Cublas(0, lambda nbytes: Block(256))
gemms = [p for s in samples() for p in planner.plan(s.program).problems if type(p) is Gemm]
for gemm in gemms:
    with pytest.raises(DeviceFailed, match="NOT_INITIALIZED"):
        next(library.engines(gemm)).launch([256, 512, 768], 0)
print(*sorted({"tf32" if gemm.tf32 else str(gemm.dtype) for gemm in gemms}))
"""


def test_the_bindings_take_our_arguments_and_their_errors_become_ours(tmp_path):
    environment = servers.with_fake_nvidia_driver(tmp_path, version=13000, status=100)
    precisions = servers.run_python(CALLS_WITHOUT_A_HANDLE, env=environment)
    assert precisions.split() == ["bfloat16", "float16", "float32", "float64", "tf32"]


# cuDNN offers an engine for attention only if the driver has all of these.
DRIVER_FUNCTIONS = """
    cuCtxGetCurrent cuCtxGetLimit cuCtxPopCurrent cuCtxPushCurrent cuDeviceGet cuDeviceGetCount
    cuGetErrorName cuGetErrorString cuKernelGetAttribute cuKernelGetFunction cuKernelSetAttribute
    cuLaunchCooperativeKernel cuLaunchKernel cuLaunchKernelEx cuLibraryGetKernel cuLibraryLoadData
    cuLibraryLoadFromFile cuLibraryUnload cuLinkAddData cuLinkComplete cuLinkCreate cuLinkDestroy
    cuOccupancyMaxPotentialClusterSize cuStreamGetCtx
"""
PLANS_ATTENTION = """
import sys
from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda import cudnn, planner
from outboard_kernels.cuda.plan import AttentionProblem
from outboard_server.execution.selftest.samples import samples

library = cudnn.Cudnn.without_gpu(int(sys.argv[1]))
for problem in [p for s in samples() for p in planner.plan(s.program).problems]:
    if type(problem) is AttentionProblem:
        try:
            print(list(library.engines(problem)))
        except DeviceFailed as refusal:
            print("compiled" if "cuLibraryLoadData" in str(refusal) else refusal)
"""


@pytest.mark.parametrize(
    ("capability", "outcome"), [(75, "[]"), (86, "compiled"), (90, "compiled")]
)
def test_attention_gets_as_far_as_loading_its_kernels(tmp_path, capability, outcome):
    environment = servers.with_fake_nvidia_driver(tmp_path, 13000, 100, DRIVER_FUNCTIONS.split())
    printed = servers.run_python(PLANS_ATTENTION, str(capability), env=environment)
    assert printed.splitlines() == [outcome] * 2
