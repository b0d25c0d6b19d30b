"""Finds in a function's bytecode the expressions that name a value, such as `self.config["lr"]`.

Bytecode is there even when the source is not, as at Python's prompt.
"""

import dis
import functools
from collections import deque
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


class Step(NamedTuple):
    """`.key`, or `[key]` if it is an item."""

    key: str | int
    is_item: bool = False

    def __str__(self) -> str:
        return f"[{self.key!r}]" if self.is_item else f".{self.key}"


class Read(NamedTuple):
    """A variable and the steps that follow it. `f().lr` has steps and no variable."""

    variable: str = ""
    is_global: bool = False
    steps: tuple[Step, ...] = ()


@functools.lru_cache(1024)
def reads_in(code: CodeType) -> tuple[Read, ...]:
    return tuple(dict.fromkeys(read for read in _reads(code) if read.variable or read.steps))


@functools.lru_cache(1024)
def names_assigned_in(code: CodeType) -> frozenset[str]:
    """Of the globals, closure variables and attributes that the code has an assignment to."""
    return frozenset(op.argval for op in dis.get_instructions(code) if op.opname in _STORES)


def _reads(code: CodeType) -> Iterator[Read]:
    ops = deque(op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG")
    previous = read = Read()
    while ops:
        op, steps = ops.popleft(), read.steps
        is_key = op.opname in _CONSTANTS and type(op.argval) in (str, int)
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            read = read._replace(steps=(*steps, Step(op.argval)))
        elif is_key and (ops[0].opname == "BINARY_SUBSCR" or ops[0].argrepr == "[]"):
            ops.popleft()
            read = read._replace(steps=(*steps, Step(op.argval, is_item=True)))
        elif is_key and steps[-1:] == (Step("get"),):
            read = read._replace(steps=(*steps[:-1], Step(op.argval, is_item=True)))
        elif is_key and previous.variable in ("getattr", "hasattr"):
            previous, read = Read(), read._replace(steps=(*steps, Step(str(op.argval))))
        else:
            yield read
            previous, read = read, _started_by(op)


def _started_by(op: dis.Instruction) -> Read:
    if op.opname == "LOAD_GLOBAL":
        return Read(op.argval, is_global=True)
    if op.opname == "LOAD_DEREF" or "LOAD_FAST" in op.opname:
        # From Python 3.13 on, one instruction may have two variables. Steps follow the last.
        return Read(op.argval[-1] if isinstance(op.argval, tuple) else op.argval)
    return Read()
