"""The self-test's programs. Together they use every kind of kernel and of library call."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn, Self

import numpy as np

import outboard_server.compiler.primitives as p
from outboard_kernels import dtypes
from outboard_kernels.attention import Operands, Scoring
from outboard_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT64
from outboard_kernels.in_place import with_updates_in_place
from outboard_kernels.packing import Packing
from outboard_kernels.program import Convolution, Program, Shape, Spec
from outboard_server.compiler.checks import Checks
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.simplify import build_program

_PRECISIONS: dict[str, tuple[np.dtype, bool]] = {
    "float32": (FLOAT32, False),
    "TF32": (FLOAT32, True),
    "float16": (FLOAT16, False),
    "bfloat16": (BFLOAT16, False),
}


class Sample(NamedTuple):
    part: str  # what it tests, for messages
    program: Program  # All its arguments are fed, and all its results fetched.
    library: str = ""  # the library that must do some of the work, as a profile names it


def samples() -> Iterator[Sample]:
    dtype: np.dtype
    for dtype in (FLOAT32, FLOAT64):
        yield _sample(f"fused kernels in {dtype}", _mathematics, dtype, (33, 20), (20,))
    for dtype in (FLOAT16, BFLOAT16):
        yield _sample(f"fused kernels in {dtype}", _arithmetic, dtype, (33, 21), (21,))
    yield _sample("fused kernels of integers", _integer_arithmetic, INT32, (33, 20), (20,))
    yield _sample("conversions", _conversions, FLOAT32, (2000,))
    yield _sample("reductions of rows", _row_work, FLOAT32, (37, 1000))
    yield _sample("reductions of columns", _column_work, BFLOAT16, (300, 44))
    yield _sample("reductions across blocks", lambda x: [abs(x).sum()], FLOAT32, (1 << 17,))
    yield _sample("gather and scatter", _gather_and_scatter, FLOAT32, (7, 5), (600, 5))
    yield _sample("running sums and sorting", _scan_and_sort, FLOAT32, (3, 150))
    yield _sample("windows and padding", _windows, FLOAT32, (2, 3, 9, 9))
    yield _sample("random bits", lambda draw: [p.random_bits(draw, 1001)], UINT64, (4,))
    yield _convolution_sample("convolution in float64", FLOAT64)
    yield _product_sample("cuBLAS in float64", FLOAT64, tf32=False)
    for name, (dtype, tf32) in _PRECISIONS.items():
        yield _product_sample(f"cuBLAS in {name}", dtype, tf32)
        yield _convolution_sample(f"cuDNN in {name}", dtype, tf32, library="cuDNN")
    # The rest use the libraries too, and come last so that the first failure names the cause.
    yield _sample("packed matrices", _packed_products, BFLOAT16, (40, 32), (40, 2), (2, 64))
    yield _attention_sample("fused attention", BFLOAT16, 64, 64)  # if the card has it
    for dtype in (FLOAT16, BFLOAT16):
        yield _attention_sample(f"attention in blocks in {dtype}", dtype, 520, 8)
    yield _sample("attention over a cache", _cached_attention, FLOAT32, (2, 2, 3, 8), (2, 1, 9, 8))
    yield _sample("loops", _scan, FLOAT32, (5, 3, 7), (7, 7))
    yield _sample("loops that read a condition", _conditional_loop, FLOAT32, (33,))


def guarded_update() -> Program:
    """Return a program that updates two tables in place, and has a guard on its index.

    Before the guard it sets `marks[index % 8] = index`, and after it `table += table[index]`.
    """
    with _Lowering() as lowering:
        table, marks = (_argument(key, Spec(FLOAT32, (8,)), on_host=False) for key in (0, 1))
        index = _argument(2, Spec(INT64, ()))
        marks = p.scatter(marks, index % 8, index, 0, "set")
        table += p.gather(table, p.checked_indices(index, 8, wrap=False), 0)
        program, _ = build_program([table, marks], [], False, lowering.meter)
    return with_updates_in_place(program._replace(overwrites=(0, 1)))


def huge_sum() -> Program:
    """Return a program with 64-bit indices. It needs gigabytes, so it is compiled but never run."""
    return _sample("", lambda x: [p.exp(x).sum(1)], FLOAT32, (1 << 16, 1 << 16)).program


def _arithmetic(x: Value, y: Value) -> list[Value]:
    return [x + y, x - y, x * y, x / y, p.where(x < y, -x, abs(y)), p.maximum(x, y), p.relu(x)]


def _mathematics(x: Value, y: Value) -> list[Value]:
    unary = [
        p.sign, p.floor, p.ceil, p.rint, p.sqrt, p.cbrt, p.exp, p.expm1, p.log, p.log1p, p.erf,
        p.sigmoid, p.sin, p.cos, p.tan, p.sinh, p.cosh, p.tanh, p.arcsin, p.arccos, p.arctan,
        p.arcsinh, p.arccosh, p.arctanh,
    ]  # fmt: skip
    binary = [p.arctan2, p.power, p.minimum, p.floor_divide, p.remainder, p.fmod]
    return [*_arithmetic(x, y), *(f(x) for f in unary), *(f(x, y) for f in binary)]


def _integer_arithmetic(x: Value, y: Value) -> list[Value]:
    """Test integer operations. The random operands overflow, which must wrap around."""
    small = y & 7
    bits = [~x, x & y, x | y, x ^ y, p.left_shift(x, small), p.right_shift(x, small)]
    comparisons = [p.equal(x & 7, small), p.not_equal(x & 7, small), x <= y]
    return [x + y, x * y, x // small, x % small, x**small, *bits, *comparisons]


def _conversions(x: Value) -> list[Value]:
    """Test casts. Some values are too large for the narrow integers, which must saturate."""
    targets = sorted(dtypes.INTEGERS | dtypes.FLOATS | {dtypes.BOOL}, key=str)
    counted = p.iota(x.size) + p.constant(np.arange(x.size) % 7, UINT8)
    return [counted, *((x * 20_000).astype(dtype) for dtype in targets)]


def _row_work(x: Value) -> list[Value]:
    powers = p.exp(p.subtract_peak(x, x.max(1, keepdims=True)))
    return [powers / powers.sum(1, keepdims=True), x.min(1)]


def _column_work(x: Value) -> list[Value]:
    return [x.sum(0), x.max(0)]


def _gather_and_scatter(table: Value, rows: Value) -> list[Value]:
    """Test indexing. Many rows go to each place at once, which needs atomic operations."""
    indices = p.checked_indices((abs(rows).max(1) * 1000).astype(INT64) % 7, 7)
    counts = p.scatter(table.astype(INT64), indices, (rows * 9).astype(INT64), 0)
    combined = [p.scatter(table, indices, rows, 0, operation) for operation in ("add", "maximum")]
    picked = p.gather(table, indices, 0)
    return [picked, counts, *combined, p.scatter(table, indices, -picked, 0, "set")]


def _scan_and_sort(x: Value) -> list[Value]:
    return [p.cumsum(x, 1), p.argsort(x, 1)]


def _windows(x: Value) -> list[Value]:
    windows = p.windows(x, (3, 3), (2, 2), (1, 1))
    padded = p.pad(p.concatenate([x, x.transpose(0, 1, 3, 2)], 1), [(1, 2)])
    return [windows.max((0, 1)), p.overlap_add(windows, x.shape, (2, 2), (1, 1)), padded]


def _packed_products(numbers: Value, scales: Value, x: Value) -> list[Value]:
    """Test rows of whole words, and then rows that end within a byte and have zero points."""
    codes = (numbers * 1000).astype(INT32).astype(UINT8)
    results = []
    for matrix, packing in [
        ([codes, scales], Packing((40, 64), (1, 32), 4, False, 8)),
        ([codes, scales, p.slice_along(codes, 1, 0, 1)], Packing((40, 61), (1, 31), 4, True, 0)),
    ]:
        results.append(p.dequantize(matrix, packing, x.dtype))
        for axis, length in enumerate(packing.shape):
            results.append(p.packed_matmul(p.slice_along(x, 1, 0, length), matrix, packing, axis))
    return results


def _scan(rows: Value, weight: Value) -> list[Value]:
    """Test a product and a fused kernel on rows of a length that needs padding."""
    loop = p.Loop()
    with loop.trip():
        state = loop.carry(rows.max(0))
        loop.updates[state] = p.tanh(state @ weight / 8 + loop.row_of(rows))
    return loop.scan(rows.shape[0], [state], [-state])


def _conditional_loop(x: Value) -> list[Value]:
    loop = p.Loop()
    with loop.trip():
        state, is_small = loop.carry(abs(x)), loop.carry(p.constant(True))
        loop.updates |= {state: state * 2, is_small: state.max() < 100}
    return loop.repeat(is_small, [state])


def _attention_sample(part: str, dtype: np.dtype, queries: int, width: int) -> Sample:
    # Each query sees at least half the keys, so that the rounding errors of none stand out.
    keys = 128

    def with_gradients(q: Value, k: Value, v: Value, g: Value) -> list[Value]:
        x, scoring = Operands(q, k, v), Scoring(scale=0.05, highest=keys // 2)
        results = p.attention(x, scoring)
        return [results[0], *p.attention_gradient(results, g, x, scoring, of_bias=False)]

    q, k = (1, 2, queries, width), (1, 1, keys, width)
    return _sample(part, with_gradients, dtype, q, k, k, q)


def _cached_attention(q: Value, k: Value) -> list[Value]:
    lengths = p.iota(2) + 5
    v = p.where(p.expand_dims(p.iota(9), 1) < 6, k, np.nan)
    return p.attention(Operands(q, k, v, lengths=lengths), Scoring(scale=0.05))[:1]


def _product_sample(part: str, dtype: np.dtype, tf32: bool) -> Sample:
    def products(a: Value, b: Value) -> list[Value]:
        return [a @ b, b.transpose(0, 2, 1) @ b]

    sample = _sample(part, products, dtype, (3, 48, 128), (3, 128, 40), tf32=tf32)
    return sample._replace(library="cuBLAS")


def _convolution_sample(
    part: str, dtype: np.dtype, tf32: bool = False, library: str = ""
) -> Sample:
    conv = Convolution((2, 16, 9, 9), (8, 16, 3, 3), (2, 8, 5, 5), (2, 2), (1, 1), (1, 1))

    def with_gradients(x: Value, weight: Value, y: Value) -> list[Value]:
        return [
            p.convolve("conv", x, weight, conv),
            p.convolve("conv_input_gradient", y, weight, conv),
            p.convolve("conv_weight_gradient", x, y, conv),
        ]

    return _sample(part, with_gradients, dtype, *conv[:3], tf32=tf32)._replace(library=library)


def _sample(
    part: str,
    compute: Callable[..., Sequence[Value]],
    dtype: np.dtype,
    *shapes: Shape,
    tf32: bool = False,
) -> Sample:
    with _Lowering() as lowering:
        arguments = [_argument(key, Spec(dtype, shape)) for key, shape in enumerate(shapes)]
        return Sample(part, build_program([], compute(*arguments), tf32, lowering.meter)[0])


def _argument(key: int, spec: Spec, on_host: bool = True) -> Value:
    value = Value("feed", (), {}, spec)
    value.place = p.Place(key, on_host)
    return value


class _Lowering:
    """Lets primitives be applied outside any graph, within a `with` block."""

    origin = "the self-test"
    autocast: np.dtype | None = None

    def __init__(self) -> None:
        self.meter = Meter()
        self.checks = Checks()

    def __enter__(self) -> Self:
        self._token = p.current_trace.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        p.current_trace.reset(self._token)

    def yield_point(self) -> None:
        """Do nothing, since nobody else uses the device yet."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("a sample is one program, with no state")

    read = next_draw = look_for_nan = note_gradient = _refuse
