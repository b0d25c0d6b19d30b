"""Reads the bytecode around the instruction that a frame is running.

Bytecode is there even when the source is not, as at Python's prompt. An operand is found by the
depth of the stack: its instructions begin where the stack last had the depth of the slot below it.
"""

import bisect
import dis
import functools
import inspect
import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

_IDLE = ("EXTENDED_ARG", "KW_NAMES", "NOP", "PUSH_NULL")
_ITERATING = ("FOR_ITER", "LIST_EXTEND", "UNPACK_EX", "UNPACK_SEQUENCE")
_MUTATING_METHODS = ("fill", "partition", "put", "sort")


class Instruction(NamedTuple):
    offset: int
    name: str
    argument: Any
    depth: int  # the depth of the stack before it runs
    first_jump: int  # the offset of the first instruction that jumps ahead to it, or else its own


class CallSite(NamedTuple):
    """The parts of a call that are plain names, such as `np.asarray` or `self.rows[i]`."""

    name: str = ""  # the function's
    function: Any = None
    first_argument: Any = None


def is_binary_operator(frame: FrameType) -> bool:
    instructions, index = _running(frame.f_code, frame.f_lasti)
    return instructions[index].name == "BINARY_OP"


def is_iterating(frame: FrameType) -> bool:
    instructions, index = _running(frame.f_code, frame.f_lasti)
    return instructions[index].name in _ITERATING


def names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that the code mentions, in its comprehensions too."""
    inner = (names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def containers_of(value: object, frame: FrameType) -> Iterator[Any]:
    """Yield the containers in the frame's later statements of the form `container[key] = value`."""
    instructions, now = _running(frame.f_code, frame.f_lasti)
    for index in range(now + 1, len(instructions)):
        if instructions[index].name == "STORE_SUBSCR":
            start = _start(instructions, index, instructions[index].depth - 3)
            stack, _ = _loaded(instructions[start:index], frame)
            if len(stack) > 1 and stack[0] is value:
                yield stack[1]


def call_in(frame: FrameType) -> CallSite:
    """Return the call that the frame is making, or an empty one if it is doing something else."""
    instructions, index = _running(frame.f_code, frame.f_lasti)
    if not instructions[index].name.startswith("CALL"):
        return CallSite()
    # Functions take two slots, the second for `self`. The result replaces them.
    base = instructions[index + 1].depth - 1
    function, argument, end = (_start(instructions, index, base + slots) for slots in (0, 2, 3))
    callee = [part for part in instructions[function:argument] if part.name not in _IDLE]
    value = _value_of(callee, frame)
    if len(callee) > 1 and all(part.name.startswith("LOAD") for part in callee):
        name = ".".join(str(part.argument) for part in callee)
    else:  # A variable may have any name, so the function's own says more.
        name = getattr(value, "__name__", "")
    return CallSite(name, value, _value_of(instructions[argument:end], frame))


@functools.lru_cache(1024)
def writes_into_result(code: CodeType, offset: int) -> bool:
    """Whether the result of this call is only written into, as in `f()[0][1] = y`."""
    instructions, index = _running(code, offset)
    if not instructions[index].name.startswith("CALL"):
        return False
    slot = instructions[index + 1].depth
    for instruction, following in itertools.pairwise(instructions[index + 1 :]):
        match instruction.name, instruction.argument, instruction.depth - slot:
            case ("STORE_SUBSCR", _, 1) | ("STORE_SLICE", _, 2):
                return True
            case "LOAD_ATTR" | "LOAD_METHOD", method, 0 if method in _MUTATING_METHODS:
                return True
            case "COPY", position, above if position > above:
                # `a[k] += y` copies both `a` and `k`. A single copy is kept, as by `:=`.
                return position == above + 1 > 1 and following.name == "COPY"
        if following.depth < slot:
            break
    return False


def _start(instructions: Sequence[Instruction], call: int, depth: int) -> int:
    """Return the index at which a call begins to compute what lies above this stack depth."""
    latest = instructions[call].offset  # An operand cannot begin between its own branches.
    for index in range(call, 0, -1):
        if instructions[index].depth <= depth and instructions[index].offset <= latest:
            return index
        latest = min(latest, instructions[index].first_jump)
    return 0


def _value_of(instructions: Sequence[Instruction], frame: FrameType) -> Any:
    """Return what the instructions load, or None if they compute. No user code runs."""
    stack, is_all = _loaded(instructions, frame)
    return stack[0] if stack and is_all else None


def _loaded(instructions: Sequence[Instruction], frame: FrameType) -> tuple[list[Any], bool]:
    """Return the stack before the first instruction that computes, and True if none does."""
    variables = ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)
    stack: list[Any] = []
    for _, name, argument, *_ in instructions:
        if name in ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF") or name.startswith("LOAD_FAST"):
            # From Python 3.13 on, one instruction may load two variables.
            stack += map(variables.get, argument if isinstance(argument, tuple) else [argument])
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(argument)
        elif name in ("LOAD_ATTR", "LOAD_METHOD") and stack:
            stack[-1] = inspect.getattr_static(stack[-1], argument, None)
        elif name == "BINARY_SUBSCR" and len(stack) > 1:
            stack[-2:] = [_item(*stack[-2:])]
        elif name not in _IDLE:
            return stack, False
    return stack, True


def _item(container: Any, key: Any) -> Any:
    if isinstance(container, dict) and isinstance(key, int | str):
        return dict.get(container, key)
    if isinstance(container, list | tuple) and isinstance(key, int):
        return container[key] if -len(container) <= key < len(container) else None
    return None


def _running(code: CodeType, offset: int) -> tuple[list[Instruction], int]:
    """Return the code's instructions, and the index of the one at this offset."""
    instructions = _instructions_of(code)
    index = bisect.bisect(instructions, offset, key=lambda instruction: instruction.offset) - 1
    return instructions, index


@functools.lru_cache(256)
def _instructions_of(code: CodeType) -> list[Instruction]:
    instructions: list[Instruction] = []
    depth = 0
    jumps: dict[int, tuple[int, int]] = {}  # by their target: the depth there, and their offset
    for op in dis.get_instructions(code):
        depth, first_jump = jumps.get(op.offset, (depth, op.offset))
        name = "BINARY_SUBSCR" if (op.opname, op.argrepr) == ("BINARY_OP", "[]") else op.opname
        if instructions and instructions[-1].name == "PRECALL":  # Python 3.11 splits a call in two.
            instructions[-1] = instructions[-1]._replace(name=name)
        else:
            instructions.append(Instruction(op.offset, name, op.argval, depth, first_jump))
        if op.opcode in dis.hasjrel:
            depth_there = depth + dis.stack_effect(op.opcode, op.arg, jump=True)
            jumps.setdefault(op.argval, (depth_there, op.offset))
        depth += dis.stack_effect(op.opcode, op.arg, jump=False)
    return instructions
