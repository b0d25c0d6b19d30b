"""From a program's convolutions to the problems that cuDNN is asked to solve for them."""

import numpy as np

from outboard_kernels.cuda.plan import ConvolutionProblem
from outboard_kernels.dtypes import FLOAT32, FLOAT64, HALVES
from outboard_kernels.program import Convolution


def candidate_problems(
    primitive: str, conv: Convolution, dtype: np.dtype, tf32: bool, optimize: bool
) -> list[ConvolutionProblem]:
    """Return the ways in which cuDNN could compute a primitive, the best first."""
    if dtype == FLOAT64:
        return []
    # What follows a convolution keeps its order, so a network's activations are rearranged once.
    channels_last = optimize and wants_channels_last(dtype, tf32)
    problem = ConvolutionProblem(primitive, _at_least_2d(conv), dtype, tf32, channels_last)
    if dtype not in HALVES:
        return [problem]
    # Cards before Ampere have no bfloat16 convolution. TF32 holds any 16-bit float exactly.
    return [problem, problem._replace(dtype=FLOAT32, tf32=True)]


def wants_channels_last(dtype: np.dtype, tf32: bool) -> bool:
    """Return whether a convolution runs on tensor cores, which need that order."""
    return dtype in HALVES or (dtype == FLOAT32 and tf32)


def _at_least_2d(conv: Convolution) -> Convolution:
    if len(conv.window) > 1:
        return conv
    x, weight, y = ((*shape[:2], 1, shape[2]) for shape in (conv.input, conv.weight, conv.output))
    return Convolution(x, weight, y, (1, *conv.strides), (0, *conv.padding), (1, *conv.dilations))
