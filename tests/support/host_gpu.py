"""A stand-in for a GPU, under the real CUDA back end.

Our kernels run as compiled from their CUDA source. cuBLAS and cuDNN are imitated from their
documented conventions. Fresh memory is full of NaNs, and its edges are checked for stray writes.
"""

import collections
import contextlib
import ctypes
import functools
import heapq
import json
import sys
import weakref
from pathlib import Path

import numpy as np

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cpu.kernels import kernel_for
from outboard_kernels.cpu.memory import require_host_memory
from outboard_kernels.cuda.allocator import Allocator
from outboard_kernels.cuda.backend import CudaBackend
from outboard_kernels.cuda.compiling.compiler import Compiler
from outboard_kernels.cuda.driver import Engine
from outboard_kernels.cuda.plan import ALIGNMENT, AttentionProblem, Gemm
from outboard_kernels.cuda.views import channels_last
from outboard_kernels.dtypes import computed_in
from outboard_kernels.program import Instruction, Spec
from support import host_kernels

WORKER = [sys.executable, "-P", host_kernels.__file__]

_POOLED_BYTES = 1 << 20


class Allocation:
    def __init__(self, block, start):
        self.ptr = block.ctypes.data + start


def at(address, dtype, count):
    nbytes = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype)


class HostDriver:
    name = "cuda:0"
    description = "emulated on the host"
    compiler = Compiler(WORKER)

    def __init__(self):
        self.counts = collections.Counter()
        self._pool = collections.defaultdict(list)  # As on a GPU, the lowest address goes first.
        self._captured = None

    def current(self):
        return contextlib.nullcontext()

    def limit_memory(self, nbytes):
        return nbytes or 8 << 30

    def trim(self):
        self.counts["trims"] += 1
        self._pool.clear()

    def allocate(self, nbytes):
        assert self._captured is None
        require_host_memory(nbytes)
        spare = self._pool[nbytes]
        block = heapq.heappop(spare)[1] if spare else np.empty(nbytes + 3 * ALIGNMENT, np.uint8)
        block[:] = 0xFF
        start = ALIGNMENT + -block.ctypes.data % ALIGNMENT
        allocation = Allocation(block, start)
        weakref.finalize(allocation, self._free, block, start, nbytes)
        return allocation

    def _free(self, block, start, nbytes):
        if not ((block[:start] == 0xFF).all() and (block[start + nbytes :] == 0xFF).all()):
            self.counts["stray writes"] += 1
        if nbytes <= _POOLED_BYTES:
            heapq.heappush(self._pool[nbytes], (block.ctypes.data, block))

    def pinned(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def write(self, address, array):
        assert self._captured is None
        assert array.flags.c_contiguous
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def read(self, address, array):
        self.synchronize()
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, target, source, nbytes):
        assert self._captured is None
        self.counts["copied bytes"] += nbytes
        ctypes.memmove(target, source, nbytes)

    def synchronize(self):
        assert self._captured is None
        assert not self.counts["stray writes"]

    def load(self, binary):
        assert self._captured is None
        return functools.partial(self._enqueue, host_kernels.host_kernel(binary))

    def gemm(self, gemm, addresses):
        self._enqueue(_gemm, gemm, addresses)

    def engines(self, problem):
        if isinstance(problem, Gemm):
            yield Engine(0, lambda addresses, _: self.gemm(problem, addresses))
        elif isinstance(problem, AttentionProblem):
            yield Engine(1024, functools.partial(self._enqueue, attend, problem))
        elif problem.geometry.groups > 1:  # so that the path without cuDNN is run too
            raise DeviceFailed("the stand-in takes no groups")
        else:
            yield Engine(1024, functools.partial(self._enqueue, convolve, problem))

    def capture(self, enqueue):
        self.counts["captures"] += 1
        self._captured = captured = []
        try:
            enqueue()
        finally:
            self._captured = None

        def launch():
            self.counts["graph launches"] += 1
            for work in captured:
                work()

        return launch

    def _enqueue(self, function, *arguments):
        if self._captured is None:
            self.counts["launches"] += 1
            function(*arguments)
        else:
            self._captured.append(functools.partial(function, *arguments))


def _column_major(address, dtype, rows, columns, leading):
    assert leading >= max(1, rows), "cuBLAS would refuse this leading dimension"
    flat = at(address, dtype, leading * (columns - 1) + rows)
    return np.ndarray((rows, columns), dtype, flat, 0, (dtype.itemsize, leading * dtype.itemsize))


@np.errstate(all="ignore")
def _gemm(gemm, addresses):
    def operand(address, layout, index, *shape):
        start = address + index * layout.batch_stride * gemm.dtype.itemsize
        stored = shape[::-1] if layout.transposed else shape
        matrix = _column_major(start, gemm.dtype, *stored, layout.leading_dimension)
        return (matrix.T if layout.transposed else matrix).astype(computed_in(gemm.dtype))

    a, b, c = addresses
    for i in range(gemm.batch):
        start = c + i * gemm.m * gemm.n * gemm.result_dtype.itemsize
        product = operand(a, gemm.a, i, gemm.m, gemm.k) @ operand(b, gemm.b, i, gemm.k, gemm.n)
        _column_major(start, gemm.result_dtype, gemm.m, gemm.n, gemm.m)[...] = product


@np.errstate(all="ignore")
def convolve(problem, addresses, workspace):
    conv = problem.geometry
    assert len(conv.window) in (2, 3)
    assert not any(address % 16 for address in addresses), "cuDNN needs aligned tensors"
    at(workspace, np.uint8, 1024)[:] = 0xFF
    shapes = {
        "conv": (conv.input, conv.weight, conv.output),
        "conv_input_gradient": (conv.output, conv.weight, conv.input),
        "conv_weight_gradient": (conv.input, conv.output, conv.weight),
    }[problem.primitive]
    order = channels_last(len(conv.input)) if problem.channels_last else range(len(conv.input))
    a, b, result = (
        at(address, problem.dtype, np.prod(shape))
        .reshape([shape[axis] for axis in order])
        .transpose(np.argsort(order))
        for address, shape in zip(addresses, shapes, strict=True)
    )
    spec = Spec(problem.dtype, result.shape)
    result[...] = kernel_for(Instruction(problem.primitive, (), (("conv", conv),), spec))(a, b)


@np.errstate(all="ignore")
def attend(problem, addresses, workspace):
    """As flash attention does, the gradient takes its weights from the log-sum-exp."""
    assert not any(address % 16 for address in addresses), "cuDNN needs aligned tensors"
    at(workspace, np.uint8, 1024)[:] = 0xFF
    x = {}

    def rounded(operand):
        return operand.astype(x["q"].dtype).astype(float)

    for name, address, (dtype, shape), strides in zip(
        problem.names, addresses, problem.specs, problem.strides, strict=True
    ):
        assert strides[3] == 1
        flat = at(address, dtype, 1 + np.dot(np.subtract(shape, 1), strides))
        x[name] = np.ndarray(shape, dtype, flat, 0, [dtype.itemsize * n for n in strides])
    scale, _, _, lowest, highest = problem.scoring
    q, shared = x["q"].astype(float), x["q"].shape[1] // x["k"].shape[1]
    k, v = (x[name].astype(float).repeat(shared, 1) for name in "kv")
    scores, lead = scale * q @ k.mT, np.arange(k.shape[2]) - np.arange(q.shape[2])[:, None]
    if highest is not None:
        scores[..., (lead > highest) | (lowest is not None and lead < lowest)] = -np.inf
    if problem.primitive == "attention":
        x["log_sums"][...] = np.logaddexp.reduce(scores, 3, keepdims=True)
    weights = np.exp(scores - x["log_sums"])
    if problem.primitive == "attention":
        x["out"][...] = rounded(weights) @ v
        return
    g = x["g"].astype(float)
    slopes = scale * weights * (g @ v.mT - (g * x["out"].astype(float)).sum(3, keepdims=True))
    slopes, weights = rounded(slopes), rounded(weights)
    x["dq"][...] = slopes @ k
    for name, by_head in {"dk": slopes.mT @ q, "dv": weights.mT @ g}.items():
        x[name][...] = by_head.reshape(len(q), -1, shared, *by_head.shape[2:]).sum(2)


if __name__ == "__main__":
    from outboard_server.commands.embedded import serve_parent
    from outboard_server.execution.device import Device, Devices

    serve_parent(Devices([Device(CudaBackend(HostDriver()))]))


class CountingDriver(HostDriver):
    """Writes its counts to a file, for a test in another process.

    It has a real GPU's allocator, since addresses decide whether a CUDA graph can be replayed.
    """

    def __init__(self, path):
        super().__init__()
        self._path, self._blocks = Path(path), {}
        allocator = Allocator(self._malloc, self._blocks.pop)
        self.allocate, self.trim = allocator.allocate, allocator.trim

    def _malloc(self, nbytes):
        block = super().allocate(nbytes)
        self._blocks[block.ptr] = block
        return block.ptr

    def synchronize(self):
        super().synchronize()
        self._path.write_text(json.dumps(self.counts))
