"""Computes small values on the host while lowering, if they depend only on constants and extents.

A value of constants is folded at once. One that depends on extents is computed by the program, and
only an operator that reads it, as a shape or a bound, has it folded too. Its elements are then
extents themselves, so the lowering still holds for other lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from outboard_kernels.backend import GuardFailed
from outboard_kernels.cpu import elementwise
from outboard_kernels.cpu.kernels import kernel_for
from outboard_kernels.extents import Extent, derived, holds, pinned, present, replaced
from outboard_kernels.program import VIEWS, Instruction, Spec
from outboard_server.compiler.primitives.value import ALIASES, BYTES_PER_ARRAY, Value

__all__ = ["constant_of_extents", "fold", "folded_numbers"]

_FOLDED_ELEMENTS = 1024  # No larger value is folded.
_BYTES_PER_NUMBER = 100

# The kernels of these primitives move the elements of an array of extents as they do numbers.
_MOVEMENTS = VIEWS - {"windows"} | {"concatenate", "gather"}
_ELEMENTWISE = elementwise.PRIMITIVES | {"guard"}


def fold(value: Value) -> None:
    """Work out what can be known now of a value, all of whose operands are static."""
    operands = value.operands
    has_extents = holds((value.shape, *value.params.values()), Extent)
    if not has_extents and all(operand.known is not None for operand in operands):
        value.known = _contents(value, [operand.known for operand in operands])
        return
    value.follows_extents = True
    if value.primitive in _MOVEMENTS | ALIASES and not has_extents:
        # Picking a fixed extent out of a shape gives a constant, as it does without extents.
        is_ready = all(x.known is not None or x.numbers is not None for x in operands)
        if is_ready and (numbers := _numbers(value)) is not None:
            if holds(tuple(numbers.flat), Extent):
                value.numbers = numbers
            else:
                value.known, value.follows_extents = numbers.astype(value.dtype), False


def constant_of_extents(contents: Any) -> Value:
    """Return an extent, or a tuple of numbers and extents, as a value."""
    is_tuple = isinstance(contents, tuple)
    numbers = contents if is_tuple else (contents,)
    dtype = np.result_type(*map(present, numbers))
    spec = Spec(dtype, (len(numbers),) if is_tuple else ())
    value = Value("constant", (), {"data": derived(_packed, dtype, *numbers), "spec": spec}, spec)
    value.follows_extents, value.numbers = True, _array_of(numbers, spec.shape)
    return value


def folded_numbers(value: Value) -> np.ndarray | None:
    """Return a value that follows extents as an array of numbers and extents, if it folds."""
    pending = [value]
    while pending:
        last = pending[-1]
        if last.known is not None or last.numbers is not None:
            pending.pop()
        elif not last.follows_extents:
            return None
        elif missing := [x for x in last.operands if x.known is None and x.numbers is None]:
            pending += missing
        elif (numbers := _numbers(last)) is None:
            return None
        else:
            last.numbers = numbers
    return value.numbers


def _contents(value: Value, contents: Sequence[Any]) -> np.ndarray | None:
    if value.primitive in ALIASES:
        return contents[0]
    if not _is_small(value):
        return None
    value.count(BYTES_PER_ARRAY + pinned(value.spec.nbytes))
    try:
        return _compute(replaced(_instruction(value), Extent, pinned), contents)
    except GuardFailed:
        return None  # The run reports the failure, if it needs the value.


def _numbers(value: Value) -> np.ndarray | None:
    if not _is_small(value):
        return None
    value.count(BYTES_PER_ARRAY + _BYTES_PER_NUMBER * pinned(value.size))
    arrays: list[Any] = [
        x.numbers if x.known is None else x.known.astype(object) for x in value.operands
    ]
    if value.primitive in ALIASES:
        return arrays[0]
    instruction = replaced(_instruction(value), Extent, pinned)
    dtypes = tuple(operand.dtype for operand in value.operands)
    if value.primitive == "gather":
        arrays[1] = arrays[1].astype(dtypes[1])
    if value.primitive in _MOVEMENTS:
        moved = kernel_for(instruction)(*arrays)  # Slicing an array of no axes gives its element.
        return moved if isinstance(moved, np.ndarray) else _array_of([moved], ())
    if value.primitive in _ELEMENTWISE:
        scalar = _OnNumbers(instruction._replace(spec=Spec(value.dtype, ())), dtypes)
        try:
            results = [derived(scalar, *elements) for elements in np.broadcast(*arrays)]
        except ArithmeticError:
            return None
        return _array_of(results, instruction.spec.shape)
    plain = [array.astype(dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
    return None if (result := _contents(value, plain)) is None else result.astype(object)


@dataclass(frozen=True)
class _OnNumbers:
    """An elementwise primitive as a function of numbers, which a tape can record and replay."""

    instruction: Instruction
    dtypes: tuple[np.dtype, ...]  # of its operands

    def __call__(self, *numbers: Any) -> Any:
        try:
            return _compute(self.instruction, list(map(np.array, numbers, self.dtypes))).item()
        except GuardFailed:
            raise ArithmeticError from None


def _is_small(value: Value) -> bool:
    # A convolution's padding may be huge, and is not metered.
    is_small = all(x.size <= _FOLDED_ELEMENTS for x in (value, *value.operands))
    return is_small and "conv" not in value.params


def _instruction(value: Value) -> Instruction:
    return Instruction(value.primitive, (), tuple(value.params.items()), value.spec)


def _compute(instruction: Instruction, contents: Sequence[np.ndarray]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(kernel_for(instruction)(*contents))


def _packed(dtype: np.dtype, *numbers: Any) -> bytes:
    return np.array(numbers, dtype).tobytes()


def _array_of(numbers: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of objects. `np.array` would ask each extent for its plain value."""
    return np.fromiter(numbers, object, len(numbers)).reshape(shape)
