"""Finds in a function's bytecode the expressions that name a value, such as `self.config["lr"]`.

Bytecode is there even when the source is not, as at Python's prompt.
"""

import dis
import enum
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

# These methods change a container, and their callers learn nothing of what it held.
WRITING_METHODS = ("add", "append", "appendleft", "clear", "extend", "insert", "update")
_CHANGING_METHODS = (*WRITING_METHODS, "discard", "pop", "popleft", "remove", "setdefault")


class Scope(enum.Enum):
    GLOBAL = enum.auto()
    CLOSURE = enum.auto()
    MODULE = enum.auto()  # the `m` of `from m import x`
    PARAMETER = enum.auto()  # It is never rebound, so it has one value in a call.
    LOCAL = enum.auto()  # It may have had any number of values.


class Lookup(NamedTuple):
    """The lookup of an attribute, `.key`, or of an item, `[key]`."""

    key: Any
    is_item: bool = False

    def __str__(self) -> str:
        return f"[{self.key!r}]" if self.is_item else f".{self.key}"


ANY_ITEM = Lookup(None, is_item=True)  # `log.append(x)` and `log[name] = x` write this.
EACH_FIELD = Lookup("*")  # It reads each field of a dataclass, and of those within it.
_READ_BY = {
    "vars": Lookup("__dict__"),
    "type": Lookup("__class__"),
    "asdict": EACH_FIELD,
    "astuple": EACH_FIELD,
}


class Use(NamedTuple):
    """A variable and the lookups that follow it. In `f().lr`, the variable is a nameless local."""

    scope: Scope = Scope.LOCAL
    variable: str = ""
    lookups: tuple[Lookup, ...] = ()
    is_write: bool = False
    is_optional: bool = False  # The value need not exist, as with `getattr` and `get`.
    is_update: bool = False  # Its end is read only to be changed, as in `n += 1` or `m.k += 1`.
    follows_read: bool = False  # It is a write such as that in `if m.k is None: m.k = 2`.


class _Op(NamedTuple):
    name: str
    argument: Any
    stack_effect: int
    line: int
    is_jump_target: bool


@dataclass
class _Expression:
    use: Use
    line: int


@functools.lru_cache(1024)
def uses_in(code: CodeType) -> tuple[Use, ...]:
    expressions = _Reader(code).expressions()
    first_read: dict[tuple[str, tuple[Lookup, ...]], int] = {}
    for each in expressions:
        if not each.use.is_write:
            first_read.setdefault((each.use.variable, each.use.lookups), each.line)

    def follows_a_read(use: Use, line: int) -> bool:
        container = use.lookups[:-1] if use.lookups and use.lookups[-1].is_item else use.lookups
        return any(first_read.get((use.variable, s), line) < line for s in (use.lookups, container))

    uses = (
        e.use._replace(follows_read=e.use.is_write and follows_a_read(e.use, e.line))
        for e in expressions
    )
    return tuple(dict.fromkeys(uses))


@functools.lru_cache(1024)
def may_tell_types(code: CodeType) -> bool:
    """Whether the code mentions `type`, or has an `except`, which could catch a TypeError."""
    names = [op.name for op in _ops_of(code)]
    has_bare_except = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    has_except = has_bare_except or "CHECK_EXC_MATCH" in names or "CHECK_EG_MATCH" in names
    return has_except or any(use[:2] == (Scope.GLOBAL, "type") for use in uses_in(code))


class _Reader:
    """Walks the instructions in order, and tracks which expression is where on Python's stack."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._ops = list(_ops_of(code))
        rebound = {op.argument for op in self._ops if op.name in ("STORE_FAST", "STORE_DEREF")}
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self._parameters = set(parameters) - rebound
        self._found: list[_Expression] = []
        self._stack: dict[int, _Expression | Lookup | None] = {}  # A constant is a Lookup.
        self._depth = self._line = 0
        self._module = ""

    def expressions(self) -> list[_Expression]:
        for index, op in enumerate(self._ops):
            if op.is_jump_target:  # The value may come from elsewhere, as in `(a if c else b).k`.
                self._stack.clear()
            self._line = op.line
            result = self._result_of(op, index)
            self._depth += op.stack_effect
            self._stack[self._depth] = result
        return self._found

    def _result_of(self, op: _Op, index: int) -> _Expression | Lookup | None:
        before = self._ops[index - 1].name
        # An update such as `a.n += 1` copies its operands, and swaps them back for the store.
        match op.name:
            case "LOAD_CONST" | "LOAD_SMALL_INT" if type(op.argument) in (str, int):
                return Lookup(op.argument, is_item=True)
            case "LOAD_GLOBAL" | "LOAD_DEREF" | "LOAD_FAST":
                return self._add(Use(self._scope_of(op), op.argument))
            case "STORE_GLOBAL" | "STORE_DEREF" if self._scope_of(op) is not Scope.LOCAL:
                self._add(Use(self._scope_of(op), op.argument, is_write=True))
            case "IMPORT_NAME":
                self._module = "." * self._ops[index - 2].argument + op.argument
            case "IMPORT_FROM":
                self._add(Use(Scope.MODULE, self._module, (Lookup(op.argument),)))
            case "LOAD_ATTR" if before == "COPY":
                self._extend(1, Lookup(op.argument), is_write=True, is_update=True)
            case "LOAD_ATTR" | "LOAD_METHOD":
                if op.argument in _CHANGING_METHODS and (owner := self._use_at(0)):
                    self._add(owner._replace(lookups=(*owner.lookups, ANY_ITEM), is_write=True))
                return self._extend(0, Lookup(op.argument))
            case "STORE_ATTR" if before != "SWAP":
                self._extend(0, Lookup(op.argument), is_write=True)
            case "BINARY_SUBSCR" if before == "COPY":
                self._extend(3, self._key_at(2) or ANY_ITEM, is_write=True, is_update=True)
            case "BINARY_SUBSCR" if key := self._key_at(0):
                return self._extend(1, key)
            case "STORE_SUBSCR" if before != "SWAP":
                self._extend(1, self._key_at(0) or ANY_ITEM, is_write=True)
            case "UPDATE" if isinstance(target := self._stack.get(self._depth - 1), _Expression):
                is_outer = target.use.scope in (Scope.GLOBAL, Scope.CLOSURE)
                target.use = target.use._replace(is_update=is_outer and not target.use.lookups)
            case "PRECALL" | "CALL" if before != "PRECALL":
                return self._call(op.argument)
            case "CALL" | "PUSH_NULL":
                return self._stack.get(self._depth)
        return None

    def _call(self, count: int) -> _Expression | None:
        """Treat a call such as `getattr(x, "k")` or `x.get("k")` as the lookup that it is."""
        callee = self._stack.get(self._depth - count)
        if not (count and isinstance(callee, _Expression)):
            return None
        _, variable, lookups, *_ = callee.use
        name = lookups[-1].key if lookups else variable
        if name == "get" and lookups and (key := self._key_at(count - 1)):
            callee.use = callee.use._replace(lookups=lookups[:-1])
            self._extend(count, key, is_optional=True)
        elif name in ("getattr", "hasattr") and (key := self._key_at(count - 2)):
            self._extend(count - 1, Lookup(str(key.key)), is_optional=True)
        elif name == "setattr" and (key := self._key_at(count - 2)):
            self._extend(count - 1, Lookup(str(key.key)), is_write=True)
        elif name in _READ_BY and count == 1 and (argument := self._use_at(0)):
            return self._add(argument._replace(lookups=(*argument.lookups, _READ_BY[name])))
        return None

    def _scope_of(self, op: _Op) -> Scope:
        if op.name.endswith("GLOBAL"):
            return Scope.GLOBAL
        if op.argument in self._code.co_freevars:
            return Scope.CLOSURE
        return Scope.PARAMETER if op.argument in self._parameters else Scope.LOCAL

    def _use_at(self, below_top: int) -> Use | None:
        entry = self._stack.get(self._depth - below_top)
        return entry.use if isinstance(entry, _Expression) else None

    def _key_at(self, below_top: int) -> Lookup | None:
        entry = self._stack.get(self._depth - below_top)
        return entry if isinstance(entry, Lookup) else None

    def _extend(self, below_top: int, lookup: Lookup, **flags: Any) -> _Expression:
        entry = self._stack.get(self._depth - below_top)
        expression = entry if isinstance(entry, _Expression) else self._add(Use())
        expression.use = expression.use._replace(lookups=(*expression.use.lookups, lookup), **flags)
        return expression

    def _add(self, use: Use) -> _Expression:
        self._found.append(_Expression(use, self._line))
        return self._found[-1]


def _ops_of(code: CodeType) -> Iterator[_Op]:
    """Yield the instructions, with the variants and pairs of later Pythons as in 3.11."""
    is_target = False
    for op in dis.get_instructions(code):
        is_target |= op.is_jump_target
        if op.opname == "EXTENDED_ARG":
            continue
        line = (op.positions and op.positions.lineno) or 0
        if "_FAST" in op.opname:
            verbs = [word for word in op.opname.split("_") if word in ("LOAD", "STORE")]
            variables = op.argval if isinstance(op.argval, tuple) else (op.argval,)
            for verb, variable in zip(verbs, variables, strict=False):
                yield _Op(f"{verb}_FAST", variable, 1 if verb == "LOAD" else -1, line, is_target)
        else:
            name = op.opname
            if name == "BINARY_OP" and op.argrepr.endswith(("[]", "=")):
                name = "BINARY_SUBSCR" if op.argrepr == "[]" else "UPDATE"
            effect = dis.stack_effect(op.opcode, op.arg, jump=False)
            yield _Op(name, op.argval, effect, line, is_target)
        is_target = False
