"""Registers whole tables of elementwise operators that have no attributes."""

from collections.abc import Callable

from outboard_server.operators.registry import operator
from outboard_server.primitives import Operand, Value, as_value

Unary = Callable[[Value], Value]
Binary = Callable[[Value, Value], Value]


def unary_operators(domain: str, **table: tuple[Unary, str]) -> None:
    """Each entry is an operator's name, its function and its documentation."""
    for name, (function, doc) in table.items():
        operator(domain, name, doc=doc)(_unary(function))


def binary_operators(domain: str, **table: tuple[Binary, str]) -> None:
    for name, (function, doc) in table.items():
        operator(domain, name, doc=doc)(_binary(function))


def _unary(function: Unary) -> Callable[[Operand], Value]:
    def lower(x: Operand) -> Value:
        return function(as_value(x))

    return lower


def _binary(function: Binary) -> Callable[[Operand, Operand], Value]:
    def lower(a: Operand, b: Operand) -> Value:
        return function(as_value(a), as_value(b))

    return lower
