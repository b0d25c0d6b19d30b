"""The kernel of a loop whose trips are so small that calling NumPy takes most of their time.

Every value of the body gets an array for the whole loop. Views are therefore made only once, and a
trip is a list of calls whose arguments are bound already, and which allocate next to nothing.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from outboard_kernels.cpu import pieces, products
from outboard_kernels.cpu.kernels import kernel_for, takes_out
from outboard_kernels.dtypes import HALVES
from outboard_kernels.program import VIEWS, Instruction, Program

_MAX_INSTRUCTIONS = _CALLS_PER_YIELD_POINT = 256
_MAX_BYTES = 1 << 20  # of all the body's values and arguments, so that they stay in the cache
_LINE_BYTES = 64  # Products are a fifth faster if their operands start at a cache line.
# A transpose up to this size is copied, since NumPy starts far sooner on contiguous operands.
_COPIED_ELEMENTS = 4096

_Call = Callable[[], object]


def small_loop_bytes(loop: Instruction) -> int | None:
    """Return the memory in which `run` keeps a loop's values, or None if the loop is not for it."""
    instructions = (body := loop.param("body")).instructions
    is_plain = not body.chains() and not any(i.results for i in instructions)
    if not is_plain or len(instructions) > _MAX_INSTRUCTIONS or loop.param("length") == 1:
        return None
    values = (*instructions, *(instructions[k] for k in body.stores))
    nbytes = sum(value.spec.nbytes + _LINE_BYTES for value in values)
    return nbytes if nbytes <= _MAX_BYTES else None


def run(loop: Instruction, *operands: np.ndarray) -> Any:
    carried, length, is_conditional = map(loop.param, ("carried", "length", "conditional"))
    scanned = range(carried, carried + loop.param("scanned"))
    body = loop.param("body")
    read = {i.param("index") for i in body.instructions if i.primitive == "load"}
    arguments = {
        k: _aligned_copy(x[0] if k in scanned else x)
        for k, x in enumerate(operands)
        if k in read or k < carried
    }
    state = [arguments[k] for k in range(carried)]
    calls, outputs = _bound(body, arguments, state)
    rows = [(arguments[k], operands[k]) for k in scanned if k in read]
    stacks = [np.empty(shape, dtype) for dtype, shape in loop.results[carried:]]
    collected = list(zip(stacks, outputs[carried:], strict=True))
    yield_point = pieces.current_yield_point.get()
    period = max(1, _CALLS_PER_YIELD_POINT // (1 + len(calls)))

    for trip in itertools.count() if length is None else range(length):
        if is_conditional and not state[0]:
            break
        if trip % period == 0:
            yield_point()
        for row, x in rows:
            row[...] = x[trip]
        for call in calls:
            call()
        for stack, row in collected:
            stack[trip] = row
    return [*map(np.array, state), *stacks]


def _bound(
    body: Program, arguments: dict[int, np.ndarray], state: Sequence[np.ndarray]
) -> tuple[list[_Call], list[np.ndarray]]:
    """Return the calls of a trip, the last of which update the state, and the body's results."""
    calls: list[_Call] = []
    arrays: list[np.ndarray] = []
    for instruction in body.instructions:
        if instruction.primitive == "load":
            arrays.append(arguments[instruction.param("index")])
        else:
            arrays.append(_bind(instruction, [arrays[k] for k in instruction.operands], calls))

    outputs = [arrays[k] for k in body.stores]
    for k, output in enumerate(outputs):  # Updating one part of the state must not change another.
        if any(np.may_share_memory(output, part) for part in state):
            outputs[k] = np.empty_like(output)
            calls.append(_assignment(outputs[k], output))
    return [*calls, *map(_assignment, state, outputs)], outputs


def _bind(instruction: Instruction, operands: Sequence[np.ndarray], calls: list[_Call]) -> Any:
    """Return the array of an instruction's result, and append the call that fills it, if any."""
    primitive, kernel = instruction.primitive, kernel_for(instruction)
    if not operands:
        return kernel()
    view = kernel(*operands) if primitive in VIEWS else None
    is_view = view is not None and np.may_share_memory(view, operands[0])  # A reshape may copy.
    if is_view and (primitive != "transpose" or instruction.spec.size > _COPIED_ELEMENTS):
        return view
    out = _aligned(instruction.spec.shape, instruction.spec.dtype)
    if is_view:
        calls.append(_assignment(out, view))
    elif takes_out(instruction) and primitive not in ("maximum", "minimum"):
        # Passing `out` by name, as those two require, takes nearly as long as the work.
        calls.append(functools.partial(kernel, *operands, out))
    elif primitive == "matmul" and HALVES.isdisjoint(x.dtype for x in operands):
        calls.append(functools.partial(np.matmul, *products.as_blas_prefers(*operands, out)))
    else:
        calls.append(functools.partial(_store, out, kernel, *operands))
    return out


def _store(out: np.ndarray, kernel: Callable[..., np.ndarray], *operands: np.ndarray) -> None:
    out[...] = kernel(*operands)


def _assignment(target: np.ndarray, source: Any) -> _Call:
    return functools.partial(target.__setitem__, ..., source)


def _aligned(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    memory = np.empty(math.prod(shape) * dtype.itemsize + _LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _LINE_BYTES)


def _aligned_copy(x: np.ndarray) -> np.ndarray:
    copy = _aligned(x.shape, x.dtype)
    copy[...] = x
    return copy
