"""Operators on the bits of integers, and on the signs, exponents and spacing of floats."""

import functools
import math

import torch

from outboard.torch._lazy.values import Value
from outboard.torch._ops.lowering import Tensor, aten, expects, lowers, node, prims
from outboard.torch._ops.pointwise import pointwise


def _shift(direction: str, x: Tensor, count: Tensor) -> Value:
    return node("onnx.BitShift", x, count, direction=direction)


pointwise(aten.bitwise_left_shift, aten.__lshift__)(functools.partial(_shift, "LEFT"))
pointwise(aten.bitwise_right_shift, aten.__rshift__)(functools.partial(_shift, "RIGHT"))


@pointwise(aten.gcd, prims.gcd)
def greatest_common_divisor(a: Tensor, b: Tensor) -> Tensor:
    # Euclid's algorithm is slowest on Fibonacci numbers, which grow by the golden ratio.
    for _ in range(math.ceil(math.log(torch.iinfo(a.dtype).max, (1 + math.sqrt(5)) / 2)) + 1):
        a, b = torch.where(b == 0, a, b), a.fmod(b)
    return a.abs()


@lowers(aten.signbit, prims.signbit)
def sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() == -math.inf)  # The reciprocal tells -0.0 from 0.0.


@pointwise(aten.copysign)
def copy_sign(x: Tensor, sign: Tensor) -> Tensor:
    return torch.where(sign.signbit(), -x.abs(), x.abs())


@lowers(aten.frexp.Tensor, prims.frexp)
def mantissa_and_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.double()
    is_regular = x.isfinite() & (x != 0)
    exponent = torch.where(is_regular, x.abs().log2().round(), 0)
    half = (exponent / 2).floor()  # The whole power of two might overflow.
    near_one = x * (-half).exp2() * (half - exponent).exp2()
    is_over = is_regular & (near_one.abs() >= 1)
    return torch.where(is_over, near_one / 2, near_one), exponent + is_over


@lowers(aten.nextafter, prims.nextafter)
def next_after(x: Tensor, target: Tensor) -> Tensor:
    limits = torch.finfo(expects().dtype)
    x, target = (operand.to(expects().dtype).double() for operand in (x, target))
    direction = (target - x).sign()
    mantissa, exponent = x.frexp()
    # Just inside a power of two, floats are half as far apart as outside it.
    power = exponent.double() - torch.where(mantissa * direction == -0.5, 2, 1)
    spacing = torch.where(x == 0, 0, power.exp2()).clamp(min=limits.tiny) * limits.eps
    moved = torch.where(x.isinf(), x.clamp(limits.min, limits.max), x + direction * spacing)
    return torch.where(
        (x == target) | target.isnan(), target, moved.copysign(x + direction * (x == 0))
    )
