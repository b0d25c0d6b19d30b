"""Calls, which are a program's instructions as the CPU runs them."""

from typing import NamedTuple

from outboard_kernels.cpu.kernels import Kernel


class Call(NamedTuple):
    result: int  # like the others, a position in the program
    kernel: Kernel
    operands: tuple[int, ...]
    released: list[int]  # the values that can be freed after it
