"""Finds chained assignments such as `x[0][1] = y`, which would change only a dropped copy."""

import dis
import sys
from typing import Any

_UPDATING_OPCODES = ("BINARY_OP", "STORE_SLICE", "STORE_SUBSCR")
_MOST_REFERENCES = 16


def is_temporary(target: object) -> bool:
    """Whether only the statement that is updating `target` refers to it.

    `__setitem__` or `__iadd__` must call this directly. pandas finds chained assignments in the
    same way, by counting references.
    """
    statement = sys._getframe(2)
    if dis.opname[statement.f_code.co_code[statement.f_lasti]] not in _UPDATING_OPCODES:
        return False
    if sys.getrefcount(target) > _Probe.references:
        return False
    # From Python 3.14 on, a statement may use a local variable without counting a reference.
    return sys.version_info < (3, 14) or id(target) not in map(id, statement.f_locals.values())


class _Probe:
    """Finds how many references this interpreter holds to the temporary of an assignment."""

    references = 0

    def __setitem__(self, key: Any, value: Any) -> None:
        while not is_temporary(self) and _Probe.references < _MOST_REFERENCES:
            _Probe.references += 1


_Probe()[0] = None
