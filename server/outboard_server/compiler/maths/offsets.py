"""Slices whose bounds are tensors, and the algebra that tells when their length is fixed."""

from collections import defaultdict
from collections.abc import Hashable

from outboard_kernels.dtypes import INTEGERS
from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths.indexing import Window
from outboard_server.compiler.primitives import Value

Bound = Value | int | None

# These limit the search for what two bounds have in common, which is nearly always close by.
_MAX_TERMS, _MAX_DEPTH = 64, 6


def slice_between(start: Bound, stop: Bound, step: Bound) -> slice | Window:
    """Return `start:stop:step`. Unless only its offset depends on data, this reads the bounds."""
    for bound in (start, stop, step):
        if isinstance(bound, Value):
            p.require_dtype(bound, INTEGERS, "integers for a slice's bounds")
            if bound.size != 1:
                raise ShapeError(f"a slice's bound must have one element, not {bound}")
    stride = 1 if step is None else _read(step)
    if isinstance(start, Value) and isinstance(stop, Value) and not is_static(start):
        length = distance(start, stop)
        if length is not None and length > 0 and stride > 0:
            return Window(start, length, stride)
    first, end = (None if bound is None else _read(bound) for bound in (start, stop))
    return slice(first, end, stride)


def _read(bound: Value | int) -> int:
    return bound.read_numbers()[0] if isinstance(bound, Value) else bound


def is_static(x: Value) -> bool:
    return x.known is not None or x.follows_extents


def distance(start: Value, stop: Value) -> int | None:
    """Return `stop - start` if all that depends on data cancels in it, and otherwise None."""
    factors: defaultdict[Value, int] = defaultdict(int, {stop: 1})
    factors[start] -= 1
    opaque: defaultdict[Hashable, int] = defaultdict(int)
    total = 0
    for _ in range(_MAX_TERMS):
        if not factors:
            return None if any(opaque.values()) else total
        # With the latest value first, a term that both bounds share cancels before it is expanded.
        factor = factors.pop(x := max(factors, key=lambda value: value.serial))
        if factor == 0:
            continue
        if is_static(x):
            total += factor * _read(x)
        elif terms := _terms(x):
            for term, scale in terms:
                factors[term] += factor * scale
        else:
            opaque[_formula(x, _MAX_DEPTH)] += factor
    return None


def _terms(x: Value) -> list[tuple[Value, int]]:
    """Return `x` as a sum of multiples of its operands, or [] if it is no such sum."""
    if not x.is_pending or any(operand.dtype not in INTEGERS for operand in x.operands):
        return []
    match x.primitive, x.operands:
        case "add", (a, b):
            return [(a, 1), (b, 1)]
        case "subtract", (a, b):
            return [(a, 1), (b, -1)]
        case "multiply", (a, b) if is_static(a) or is_static(b):
            return [(b, _read(a)) if is_static(a) else (a, _read(b))]
        case "cast", (a,) if a.dtype.itemsize <= x.dtype.itemsize:
            return [(a, 1)]
        case primitive, (a,) if primitive in p.ALIASES or primitive == "reshape":
            return [(a, 1)]
    return []


def _formula(x: Value, depth: int) -> Hashable:
    """Return a key that two values share if they are computed alike, as `t % 8` twice over is."""
    while x.is_pending and x.primitive in p.ALIASES:
        x = x.operands[0]
    if x.known is not None and x.size == 1:
        return x.spec, x.known.item()
    if not x.is_pending or depth == 0 or not 0 < len(x.operands) <= 3:
        return x
    return x.primitive, *x.params.items(), *(_formula(each, depth - 1) for each in x.operands)
