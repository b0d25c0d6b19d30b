"""Launches of the hand-written kernels in source/. Their operands are dense, but for windows."""

import functools
import math
from importlib import resources

import numpy as np

from outboard_kernels.cuda.expressions import c_type
from outboard_kernels.cuda.plan import ConvolutionProblem, Launch
from outboard_kernels.cuda.views import View
from outboard_kernels.cuda.writer import blocks_for, index_type
from outboard_kernels.dtypes import INT64, computed_in
from outboard_kernels.program import Convolution, Shape

SCAN_CHUNK = 64


@functools.cache
def read_source(name: str) -> str:
    return (resources.files(__package__) / "source" / name).read_text("utf-8")


PRELUDE = "\n".join(map(read_source, ["elements.cuh", "packs.cuh", "philox.cuh", "teams.cuh"]))


def gather(result: View, x: View, indices: View, axis: int) -> Launch:
    length, inner = _length_and_inner(x, axis)
    sizes = (length, indices.spec.size, inner)
    return _launch(["gather.cu"], result.spec.size, [result, x, indices], *sizes, T=_word(x))


def scatter(target: View, indices: View, updates: View, axis: int, operation: str) -> Launch:
    length, inner = _length_and_inner(target, axis)
    return _launch(
        ["scatter.cu"],
        updates.spec.size,
        [target, updates, indices],
        *(length, indices.spec.size, inner),
        T=target.dtype,
        Word=_word(target),
        COMBINE=operation,
        ADDS=operation == "add",
    )


def scan(result: View, x: View, axis: int, carries: View | None) -> Launch:
    """Running sums from each chunk's carry or, with no carries, each chunk's total."""
    length, inner = _length_and_inner(x, axis)
    chunks = -(-length // SCAN_CHUNK)
    return _launch(
        ["scan.cu"],
        x.spec.size // length * chunks,
        [result, x, carries or result],
        *(length, inner, SCAN_CHUNK, chunks),
        T=x.dtype,
        Result=result.dtype,
        Sum=computed_in(x.dtype),
        WRITES_RUNNING_SUMS=carries is not None,
    )


def sort(order: View, keys: View, axis: int) -> list[Launch]:
    """The rounds that sort `order`, which starts as 0, 1, 2... along the axis, by `keys`."""
    length, inner = _length_and_inner(keys, axis)
    masks = []
    for stage in range(1, (length - 1).bit_length() + 1):
        masks += [2**stage - 1, *(2**bit for bit in reversed(range(stage - 1)))]
    return [
        _launch(["sort.cu"], keys.spec.size, [order, keys], length, inner, mask, T=keys.dtype)
        for mask in masks
    ]


def overlap_add(result: View, windows: View, strides: Shape, dilations: Shape) -> Launch:
    """From (*taps, outer, inner, *positions) to (outer, inner, *space), with `inner` innermost."""
    rank, absent = len(strides), (0,) * (3 - len(strides))
    sizes, positions = windows.shape[:rank], windows.shape[-rank:]
    return _launch(
        ["window.cuh", "overlap_add.cu"],
        result.spec.size,
        [result, windows],
        *(result.shape[1], *windows.strides[rank : rank + 2]),
        *(*absent, *windows.strides[:rank], *absent, *windows.strides[-rank:]),
        *_space(result.shape[-rank:], sizes, positions, strides, (0,) * rank, dilations),
        T=result.dtype,
        Sum=computed_in(result.dtype),
        Index=index_type([result, windows]),
    )


def convolution(primitive: str, result: View, a: View, b: View, conv: Convolution) -> Launch:
    return _launch(
        ["window.cuh", "convolution.cu"],
        result.spec.size,
        [result, a, b],
        *_geometry(conv),
        T=result.dtype,
        Sum=computed_in(result.dtype),
        Index=INT64,
        COMPUTES=primitive,
    )


def convolution_sample(
    rows: View, picks: View, tensors: list[View], result: int, problem: ConvolutionProblem
) -> Launch:
    """`tensors` are the input, the weight and the output, and `result` is the number of one."""
    samples, lanes = rows.shape[0], rows.shape[1] - 1
    return _launch(
        ["window.cuh", "convolution_sample.cu"],
        samples * lanes,
        [rows, picks, *tensors],
        lanes,
        result,
        int(problem.channels_last),
        *_geometry(problem.geometry),
        T=problem.dtype,
        Index=INT64,
    )


def noise(x: View, seed: int) -> Launch:
    return _launch(["noise.cu"], x.spec.size, [x], seed, T=x.dtype)


def _launch(
    files: list[str], threads: int, views: list[View], *sizes: int, **macros: np.dtype | str | bool
) -> Launch:
    """Every kernel here takes pointers, then its number of threads, then sizes."""
    lines = [
        f"using {name} = {c_type(value)};"
        if isinstance(value, np.dtype)
        else f"#define {name} {str(value).lower()}"
        for name, value in macros.items()
    ]
    source = "\n".join([*lines, *map(read_source, files)])
    return Launch(source, blocks_for(threads), (*(v.pointer for v in views), threads, *sizes))


def _word(view: View) -> np.dtype:
    return np.dtype(f"u{view.dtype.itemsize}")


def _length_and_inner(view: View, axis: int) -> tuple[int, int]:
    return view.shape[axis], math.prod(view.shape[axis + 1 :])


def _geometry(conv: Convolution) -> list[int]:
    space = conv.input[2:], conv.window, conv.output[2:], conv.strides, conv.padding, conv.dilations
    return [*conv.input[:2], conv.weight[0], conv.groups, *_space(*space)]


def _space(*fields: Shape) -> list[int]:
    """The fields of `Axis` in window.cuh, for three axes."""
    axes = list(zip(*fields, strict=True))
    return [field for axis in [(1, 1, 1, 1, 0, 1)] * (3 - len(axes)) + axes for field in axis]
