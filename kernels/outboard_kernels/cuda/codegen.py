"""Generates CUDA source for fused elementwise kernels and reductions.

Source holds only text from this file. Sizes, strides and constants are arguments, so one kernel
serves every shape that is laid out alike.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from outboard_kernels import dtypes
from outboard_kernels.cuda.plan import THREADS, Launch, Pointer
from outboard_kernels.cuda.views import View, collapse, dense_strides, pick
from outboard_kernels.program import Shape

_UNARY = (
    *("floor", "ceil", "rint", "sqrt", "cbrt", "exp", "expm1", "log", "log1p", "erf"),
    *("negative", "absolute", "sign", "invert", "relu", "sigmoid"),
)
_CIRCULAR = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_BINARY = ("add", "subtract", "multiply", "floor_divide", "power", "maximum", "minimum")

EXPRESSIONS = {
    **{name: name + "({0})" for name in (*_UNARY, *_CIRCULAR)},
    **{"arc" + name: "a" + name + "({0})" for name in _CIRCULAR},
    **{name: name + "({0}, {1})" for name in (*_BINARY, "left_shift", "right_shift")},
    "arctan2": "atan2({0}, {1})",
    "divide": "{0} / {1}",
    "remainder": "floored_remainder({0}, {1})",
    "fmod": "truncated_remainder({0}, {1})",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "where": "{0} ? {1} : {2}",
    "cast": "{0}",
    "guard": "guard({0}, {1}, {2}, {3})",
}

_IDENTITIES = {"add": "Sum(0)", "maximum": "lowest<Sum>()", "minimum": "highest<Sum>()"}
_MAX_BLOCKS = 1 << 16  # kernels stride over the rest
_FITS_32_BITS = 1 << 30  # with room for a last stride


def c_type(dtype: np.dtype) -> str:
    if dtype == dtypes.BOOL:
        return "bool"
    return "bf16" if dtype == dtypes.BFLOAT16 else f"{dtype.kind}{8 * dtype.itemsize}"


def blocks_for(threads: int) -> int:
    return min(-(-threads // THREADS), _MAX_BLOCKS)


class Term(NamedTuple):
    """An elementwise primitive. Operands count a formula's inputs first, and then its terms."""

    primitive: str
    operands: tuple[int, ...]
    dtype: np.dtype
    reports_to: tuple[Pointer, int] | None = None  # a guard's status, and its number there


class Formula(NamedTuple):
    """Elementwise arithmetic on views of one shape."""

    inputs: tuple[View, ...]
    terms: tuple[Term, ...] = ()


def elementwise(
    formula: Formula, outputs: Mapping[int, View], unless: Pointer | None = None
) -> Launch:
    """Write the chosen values of a formula, unless the status at `unless` shows a failure."""
    views = [*formula.inputs, *outputs.values()]
    shape = views[0].shape
    kernel = _Kernel(views)
    if unless:
        kernel.line(f"if (*{kernel.pointer(unless, 'const u64')}) return;")
    kernel.line(f"FOR_EACH(Index, i, {kernel.integer(math.prod(shape))}) {{")
    offsets = kernel.offsets("i", shape, [view.strides for view in views])
    values = kernel.evaluate(formula, offsets)
    for (value, view), offset in zip(outputs.items(), offsets[len(formula.inputs) :], strict=True):
        element = c_type(view.dtype)
        target = kernel.pointer(view.pointer, element)
        kernel.line(f"{target}[{offset}] = convert<{element}>({values[value]});")
    kernel.line("}")
    return kernel.launch(blocks_for(math.prod(shape)))


def copy(source: View, target: View, unless: Pointer | None = None) -> Launch:
    """Copy bits, so that one kernel serves all dtypes of a width and NaNs stay as they are."""
    word = np.dtype(f"u{target.dtype.itemsize}")
    source = source.broadcast(target.shape)._replace(dtype=word)
    return elementwise(Formula((source,)), {0: target._replace(dtype=word)}, unless)


class Teams(NamedTuple):
    """How a reduction's threads share the work."""

    lanes: int  # threads of one block that work on one result
    lanes_adjacent: bool  # or else adjacent threads work on adjacent results
    splits: int  # blocks that work on one result; each leaves a partial result

    @classmethod
    def for_reduction(cls, formula: Formula, axes: Shape, may_split: bool) -> "Teams":
        """Let adjacent threads read adjacent memory, and make enough blocks to fill a GPU."""
        view = max(formula.inputs, key=lambda view: view.reach)
        terms = math.prod(pick(view.shape, axes))
        results = math.prod(n for axis, n in enumerate(view.shape) if axis not in axes)
        walked = [axis for axis, n in enumerate(view.shape) if n > 1 and view.strides[axis]]
        adjacent = min(walked, key=lambda axis: abs(view.strides[axis]), default=None) in axes
        most_lanes = THREADS if adjacent else THREADS // min(32, _power_of_two(results))
        lanes = min(most_lanes, _power_of_two(terms // 8))
        wanted = 1024 * THREADS // (results * lanes) if may_split else 1
        return cls(lanes, adjacent, max(1, min(wanted, terms // (32 * lanes))))


def reduction(formula: Formula, operation: str, axes: Shape, teams: Teams, result: View) -> Launch:
    """Reduce a formula's last value over `axes`, into a dense (splits, kept axes) result."""
    shape = formula.inputs[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    results, terms = math.prod(pick(shape, kept)), math.prod(pick(shape, axes))
    per_block = THREADS // teams.lanes
    tiles = -(-results // per_block)
    lane_step, team_step = (1, teams.lanes) if teams.lanes_adjacent else (per_block, 1)

    kernel = _Kernel([*formula.inputs, result])
    kernel.line(f"using Sum = {c_type(dtypes.computed_in(result.dtype))};")
    kernel.line(f"__shared__ Sum sums[{THREADS}];")
    kernel.define(results=results, terms=terms, tiles=tiles, splits=teams.splits)
    kernel.define(lanes=teams.lanes, lane_step=lane_step, team_step=team_step, teams=per_block)
    kernel.line("const Index thread = threadIdx.x, lane = thread / lane_step % lanes;")
    kernel.line("for (Index job = blockIdx.x; job < tiles * splits; job += gridDim.x) {")
    kernel.line("const Index i = job % tiles * teams + thread / team_step % teams;")
    kernel.line("const Index split = job / tiles;")
    kernel.line(f"Sum sum = {_IDENTITIES[operation]};")
    kernel.line("if (i < results) {")
    bases = kernel.offsets("i", pick(shape, kept), [pick(v.strides, kept) for v in formula.inputs])
    kernel.line("for (Index k = split * lanes + lane; k < terms; k += splits * lanes) {")
    steps = kernel.offsets("k", pick(shape, axes), [pick(v.strides, axes) for v in formula.inputs])
    values = kernel.evaluate(formula, [f"{a} + {b}" for a, b in zip(bases, steps, strict=True)])
    kernel.line(f"sum = {operation}(sum, {values[-1]});")
    kernel.line("}")
    kernel.line("}")
    kernel.line("for (Index half = lanes / 2; half > 0; half /= 2) {")
    kernel.line("sums[thread] = sum;")
    kernel.line("__syncthreads();")
    kernel.line(f"if (lane < half) sum = {operation}(sum, sums[thread + half * lane_step]);")
    kernel.line("__syncthreads();")
    kernel.line("}")
    element = c_type(result.dtype)
    target = f"{kernel.pointer(result.pointer, element)}[split * results + i]"
    kernel.line(f"if (lane == 0 && i < results) {target} = convert<{element}>(sum);")
    kernel.line("}")
    return kernel.launch(min(tiles * teams.splits, _MAX_BLOCKS))


def _power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


class _Kernel:
    """Collects a kernel's lines, its parameters and their values."""

    def __init__(self, views: Sequence[View]) -> None:
        # Dividing 64-bit integers is slow on a GPU.
        is_small = all(max(view.reach, view.spec.size) < _FITS_32_BITS for view in views)
        self._lines = [f"  using Index = {'i32' if is_small else 'i64'};"]
        self._depth = 1
        self._parameters: list[str] = []
        self._arguments: list[Pointer | int] = []

    def line(self, text: str) -> None:
        self._depth -= text.startswith("}")
        self._lines.append("  " * self._depth + text)
        self._depth += text.endswith("{")

    def pointer(self, pointer: Pointer, element: str) -> str:
        return self._parameter(f"{element}*", pointer)

    def integer(self, value: int) -> str:
        return f"Index({self._parameter('i64', value)})"

    def define(self, **integers: int) -> None:
        definitions = (f"{name} = {self.integer(value)}" for name, value in integers.items())
        self.line(f"const Index {', '.join(definitions)};")

    def offsets(self, index: str, shape: Shape, strides: Sequence[Shape]) -> list[str]:
        """For each operand, where it has the element of row-major number `index` in `shape`."""
        shape, strides = collapse(shape, strides)
        dense = dense_strides(shape)
        if all(operand == dense or not any(operand) for operand in strides):
            return [index if any(operand) else "0" for operand in strides]
        self.line(f"Index {index}0 = {index};")
        for axis in range(len(shape) - 1, 0, -1):
            extent = self.integer(shape[axis])
            self.line(f"const Index {index}{axis} = {index}0 % {extent};")
            self.line(f"{index}0 /= {extent};")

        def offset(operand: Shape) -> str:
            products = (f"{index}{k} * {self.integer(s)}" for k, s in enumerate(operand) if s)
            return index if operand == dense else " + ".join(products) or "0"

        return [offset(operand) for operand in strides]

    def evaluate(self, formula: Formula, offsets: Sequence[str]) -> list[str]:
        """Name every value of a formula. Each is rounded, so fusing never changes a result."""
        names = [f"v{k}" for k in range(len(formula.inputs) + len(formula.terms))]
        for name, view, offset in zip(names, formula.inputs, offsets, strict=False):
            source = self.pointer(view.pointer, f"const {c_type(view.dtype)}")
            self.line(f"const auto {name} = widen({source}[{offset}]);")
        for name, term in zip(names[len(formula.inputs) :], formula.terms, strict=True):
            operands = [names[operand] for operand in term.operands]
            if term.reports_to:
                status, number = term.reports_to
                operands += [self.pointer(status, "u64"), self.integer(number)]
            expression = EXPRESSIONS[term.primitive].format(*operands)
            self.line(f"const auto {name} = widen(convert<{c_type(term.dtype)}>({expression}));")
        return names

    def launch(self, blocks: int) -> Launch:
        source = "\n".join([f"KERNEL({', '.join(self._parameters)}) {{", *self._lines, "}", ""])
        return Launch(source, blocks, tuple(self._arguments))

    def _parameter(self, declared_type: str, value: Pointer | int) -> str:
        name = f"p{len(self._arguments)}"
        self._parameters.append(f"{declared_type} {name}")
        self._arguments.append(value)
        return name
