"""From views to launches of the fixed kernels in source/. All operands but windows are dense."""

import functools
import math
from collections.abc import Mapping, Sequence
from importlib import resources

import numpy as np

from outboard_kernels.attention import Scoring
from outboard_kernels.cuda.c_syntax import c_type
from outboard_kernels.cuda.plan import ConvolutionProblem, Launch
from outboard_kernels.cuda.views import View
from outboard_kernels.cuda.writer import blocks_for, index_type
from outboard_kernels.dtypes import INT64, computed_in
from outboard_kernels.extents import opaque
from outboard_kernels.program import Convolution, Shape

_SCAN_CHUNK = 64  # the elements that one thread sums

_Macros = Mapping[str, object]  # A dtype becomes a type alias, and any other value a #define.


@functools.cache
def read_source(name: str) -> str:
    return (resources.files(__package__) / "source" / name).read_text("utf-8")


PRELUDE = "\n".join(map(read_source, ["elements.cuh", "vectors.cuh", "philox.cuh", "groups.cuh"]))


def gather(result: View, x: View, indices: View, axis: int) -> Launch:
    length, inner = _length_and_inner(x, axis)
    sizes = (length, indices.spec.size, inner)
    return launch(["gather.cu"], result.spec.size, [result, x, indices], sizes, {"T": _word(x)})


def scatter(target: View, indices: View, updates: View, axis: int, operation: str) -> Launch:
    length, inner = _length_and_inner(target, axis)
    sizes, views = (length, indices.spec.size, inner), [target, updates, indices]
    sets, word = operation == "set", _word(target)
    types = {"T": word if sets else target.dtype, "Word": word}
    macros = {**types, "COMBINE": operation, "SETS": sets, "ADDS": operation == "add"}
    return launch(["scatter.cu"], updates.spec.size, views, sizes, macros)


def add_to(target: View, part: View) -> Launch:
    """Add to `target`, which is a slice of a dense tensor of four axes."""
    views, sizes = [target, part], [*part.shape[1:], *target.strides[:3]]
    macros = {"T": part.dtype, "Index": index_type(views)}
    return launch(["add_to.cu"], part.spec.size, views, sizes, macros)


def counted_keys(
    result: View, weights: View, values: View, lengths: View, first_key: int
) -> Launch:
    """Mend `weights @ values`, which has four axes, where keys past the lengths have made NaN."""
    sizes = [*result.shape[1:], first_key, values.shape[2], *weights.strides, *values.strides]
    views = [result, weights, values, lengths]
    macros = {"T": result.dtype, "Sum": computed_in(result.dtype)}
    return launch(["counted_keys.cu"], result.spec.size, views, sizes, macros)


@opaque
def scan_chunks(length: int) -> int:
    return -(-length // _SCAN_CHUNK)


def scan(result: View, x: View, axis: int, carries: View | None) -> Launch:
    """Compute running sums from each chunk's carry or, with no carries, each chunk's total."""
    length, inner = _length_and_inner(x, axis)
    chunks = scan_chunks(length)
    sizes, views = (length, inner, _SCAN_CHUNK, chunks), [result, x, carries or result]
    types = {"T": x.dtype, "Result": result.dtype, "Sum": computed_in(x.dtype)}
    macros = {**types, "WRITES_RUNNING_SUMS": carries is not None}
    return launch(["scan.cu"], x.spec.size // length * chunks, views, sizes, macros)


def sort(order: View, keys: View, axis: int) -> list[Launch]:
    """Return the rounds that sort `order`, which starts as 0, 1, 2... along the axis, by `keys`."""
    length, inner = _length_and_inner(keys, axis)
    masks = []
    for stage in range(1, (length - 1).bit_length() + 1):
        masks += [2**stage - 1, *(2**bit for bit in reversed(range(stage - 1)))]
    views, macros = [order, keys], {"T": keys.dtype}
    return [launch(["sort.cu"], keys.spec.size, views, (length, inner, m), macros) for m in masks]


def overlap_add(result: View, windows: View, strides: Shape, dilations: Shape) -> Launch:
    """Sum windows (*taps, outer, inner, *positions) into a channels-last (outer, inner, *space)."""
    rank, absent = len(strides), (0,) * (3 - len(strides))
    taps, positions = windows.shape[:rank], windows.shape[-rank:]
    planes = (result.shape[1], *windows.strides[rank : rank + 2])
    window_strides = absent + windows.strides[:rank] + absent + windows.strides[-rank:]
    space = _space(result.shape[-rank:], taps, positions, strides, (0,) * rank, dilations)
    views, sizes = [result, windows], [*planes, *window_strides, *space]
    macros = {"T": result.dtype, "Sum": computed_in(result.dtype), "Index": index_type(views)}
    return launch(["window.cuh", "overlap_add.cu"], result.spec.size, views, sizes, macros)


def convolution(primitive: str, result: View, a: View, b: View, conv: Convolution) -> Launch:
    types = {"T": result.dtype, "Sum": computed_in(result.dtype), "Index": INT64}
    macros = {**types, "COMPUTES": primitive}
    files = ["window.cuh", "convolution.cu"]
    return launch(files, result.spec.size, [result, a, b], _geometry(conv), macros)


def convolution_sample(
    rows: View, picks: View, tensors: list[View], result: int, problem: ConvolutionProblem
) -> Launch:
    """Recompute picked elements of `tensors[result]`, among the input, weight and output."""
    samples, lanes = rows.shape[0], rows.shape[1] - 1
    files, views = ["window.cuh", "convolution_sample.cu"], [rows, picks, *tensors]
    sizes = [lanes, result, int(problem.channels_last), *_geometry(problem.geometry)]
    return launch(files, samples * lanes, views, sizes, {"T": problem.dtype, "Index": INT64})


def attention_sample(
    rows: View, picks: View, tensors: Mapping[str, View], result: str, scoring: Scoring
) -> Launch:
    """Recompute picked elements of a result. The tensors are named as in `AttentionProblem`."""
    q, k, v, out = (tensors[name] for name in ("q", "k", "v", "out"))
    target = out if result == "log_sums" else tensors[result]
    strided = [q, k, v, out, tensors.get("g", out), target]
    samples, lanes = rows.shape[0], rows.shape[1] - 1
    (_, heads, queries, width), (_, groups, keys, value_width) = q.shape, v.shape
    sizes = [
        lanes, ("out", "log_sums", "dq", "dk", "dv").index(result),
        heads, groups, queries, keys, width, value_width,
        -queries if scoring.lowest is None else scoring.lowest,
        keys if scoring.highest is None else scoring.highest,
        np.float64(scoring.scale).view(INT64).item(),
        *(stride for view in strided for stride in view.strides[:3]),
    ]  # fmt: skip
    views = [rows, picks, tensors["log_sums"], *strided]
    return launch(["attention_sample.cu"], samples * lanes, views, sizes, {"T": q.dtype})


def noise(x: View, seed: int) -> Launch:
    return launch(["noise.cu"], x.spec.size, [x], [seed], {"T": x.dtype})


def launch(
    files: list[str], threads: int, views: list[View], sizes: Sequence[int], macros: _Macros
) -> Launch:
    """Build a launch. Every fixed kernel takes pointers, then its number of threads, then sizes."""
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
    """Return the fields of `Axis` in window.cuh for three axes, adding axes of extent 1."""
    axes = list(zip(*fields, strict=True))
    return [field for axis in [(1, 1, 1, 1, 0, 1)] * (3 - len(axes)) + axes for field in axis]
