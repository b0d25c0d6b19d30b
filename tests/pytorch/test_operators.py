"""Every operator, on PyTorch's own samples (OpInfo), against the CPU.

OUTBOARD_TEST_SAMPLES=20 tries that many samples of each operator, in each dtype.
"""

import itertools
import os
import random
import re

import pytest
import torch

import outboard as ob
from outboard.torch._dispatch import recipes
from outboard.torch._lazy import record
from support import opinfo
from support.opinfo import BinaryUfuncInfo, UnaryUfuncInfo, op_db

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES = int(os.environ.get("OUTBOARD_TEST_SAMPLES", 0))
INTEGERS, BF16 = (torch.bool, torch.uint8, torch.int64), torch.bfloat16
OTHER_DTYPES = (*INTEGERS, BF16, torch.float64)

# These have random or uninitialised results, or are only for CUDA or for sparse tensors.
NOT_COMPARABLE = re.compile(
    r"empty|resize|rand|(^|_)normal\b|uniform|bernoulli|multinomial|cauchy|geometric|^exponential"
    r"|dropout|rrelu|fractional_max_pool|lowrank|attention|jiterator|sparse|^torch"
)
# These raise UnsupportedError, for some arguments or for all.
REFUSED = re.compile(
    r"^fft\.(?!i?fftshift)|stft|complex|^c(half|float|double)$|polar|linalg\.eig(vals)?$"
    r"|ldl_|lstsq|igamma|airy|bessel_[jyk]|_polynomial_|histogram|hash_tensor"
    r"|_segment_reduce"
)
# For these dtypes, or for all if none is given, the result is not the CPU's.
DIFFERENT = [
    (r"^(topk|kthvalue|mode|m?sort|argsort)$", (*INTEGERS, BF16), "Ties have no set order."),
    (r"\.conv", INTEGERS, "Only floats are convolved, as on CUDA."),
    (r"interpolate|upsample", INTEGERS, "The CPU resizes bytes with rounded weights."),
    (r"grid_sample|conv_transpose|trunc_rounding", [BF16], "The CPU rounds partial results."),
    (r"^(lin|log)space", INTEGERS, "A point next to an integer may be cut to either side."),
    (r"native_layer_norm|_with_update", [BF16], "The saved moments are float32, as on CUDA."),
    (r"native_batch_norm", [], "In evaluation, the saved moments are not empty, as on CUDA."),
    (r"matrix_exp", [BF16], "The CPU gives infinities or NaN for 16-bit floats."),
    (r"^tensor_split", [], "PyTorch itself wants the indices on the CPU."),
]

OPERATORS = [op for op in op_db if not NOT_COMPARABLE.search(op.full_name)]


def name_of(op):
    return op.full_name


def is_comparable(op, dtype):
    differs = (
        re.search(name, op.full_name) and dtype in (of or [dtype]) for name, of, _ in DIFFERENT
    )
    return dtype in op.supported_dtypes("cpu") and not any(differs)


@pytest.fixture(autouse=True)
def _checked_lowerings(monkeypatch):
    """Has the server check that each new lowering gives the expected dtype and shape."""

    def checked(name, result, meta, unchecked=recipes.as_expected):
        value = unchecked(name, result, meta)
        record.nodes("outboard.AssumeSpec", 0, value, dtype=meta.dtype, shape=tuple(meta.shape))
        return value

    monkeypatch.setattr(recipes, "as_expected", checked)


def compare(call, op, sample, dtype):
    try:
        opinfo.compare(call, op, sample, dtype)
    except ob.UnsupportedError:
        if not REFUSED.search(op.full_name):
            raise


@pytest.mark.parametrize("op", OPERATORS, ids=name_of)
def test_an_operator_gives_what_the_cpu_does(op):
    draw = random.Random(op.full_name)
    others = [dtype for dtype in OTHER_DTYPES if is_comparable(op, dtype)]
    others = others if SAMPLES else draw.sample(others, min(1, len(others)))
    first, *rest = opinfo.ways_to_call(op)
    calls = itertools.cycle([first, *draw.sample(rest, len(rest))])
    for dtype in [torch.float32] * is_comparable(op, torch.float32) + others:
        for sample in opinfo.samples(op, dtype, SAMPLES or (2 if dtype == torch.float32 else 1)):
            compare(next(calls), op, sample, dtype)


ELEMENTWISE = [op for op in OPERATORS if isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)]
# C leaves a float undefined in an integer that cannot hold it. For the others, the CPU gives NaN
# for a huge argument, where the device gives the limit or the exact result.
UNLIKE_AT_EXTREMES = re.compile(r"^(byte|char|short|int|long)$|mod|remainder|polygamma|zeta")


@pytest.mark.parametrize(
    "op", [op for op in ELEMENTWISE if not UNLIKE_AT_EXTREMES.search(op.name)], ids=name_of
)
def test_zeros_infinities_and_nan_give_what_they_do_on_the_cpu(op):
    dtype = torch.float32 if is_comparable(op, torch.float32) else torch.int64
    compare(opinfo.plainly, op, opinfo.hard_sample(op, dtype), dtype)
