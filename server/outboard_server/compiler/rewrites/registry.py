"""The table of rewrite rules.

A rule is given a value that a program needs, and looks at how it is computed. It returns None, or
another value of the same spec and contents, which it builds from the operands with primitives.
Rules are tried from the results backwards, and also on the values that they build.
"""

from collections import defaultdict
from collections.abc import Callable

from outboard_server.compiler.primitives import ALIASES, Value, current_trace

Rule = Callable[[Value], Value | None]

_rules: defaultdict[str, list[Rule]] = defaultdict(list)


def rule(*primitives: str) -> Callable[[Rule], Rule]:
    """Register a rule for the results of these primitives."""

    def register(rewrite: Rule) -> Rule:
        for primitive in primitives:
            _rules[primitive].append(rewrite)
        return rewrite

    return register


def rewritten(value: Value) -> Value | None:
    """Return what the first rule that applies makes of a value, or None if none applies."""
    if value.primitive not in _rules:
        return None
    trace = current_trace.get()
    outer = trace.origin, trace.autocast
    trace.origin, trace.autocast = value.origin, None  # The operands have been rounded already.
    attempts = (rewrite(value) for rewrite in _rules[value.primitive])
    replacement = next((attempt for attempt in attempts if attempt is not None), None)
    trace.origin, trace.autocast = outer
    assert replacement is None or replacement.spec == value.spec
    return replacement


def produced_by(value: Value, *primitives: str) -> Value | None:
    """Return the value behind any aliases, if this program computes it with one of `primitives`."""
    while value.is_pending and value.primitive in ALIASES:
        value = value.operands[0]
    return value if value.is_pending and value.primitive in primitives else None
