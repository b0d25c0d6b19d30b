"""Tells a fetch that the user asked for from one that would silently cut a gradient.

`np.asarray(x)` and `float(x)` ask for a value. `np.array([x, y])`, `math.exp(x)` and SciPy reach
the same two methods of a tensor, but their results look like steps of the computation. Nothing
that the methods are passed shows the difference, so they look at who has called them.
"""

import ast
import functools
import inspect
import itertools
import linecache
import math
from types import CodeType, FrameType
from typing import Any

import numpy as np

from outboard.errors import AutogradError, InvalidArgumentError
from outboard.tracing.source import is_numerical_library, user_line

_CONVERSIONS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray)
_WITHOUT_GRADIENT = (math.isfinite, math.isinf, math.isnan, math.isclose, math.floor, math.ceil)


def refuse_hidden_fetch(caller: FrameType) -> None:
    """For a tensor that requires a gradient, and whose value `caller` is about to get."""
    if culprit := _library_function(caller) or _computation_at(caller):
        raise AutogradError(
            f"at {user_line()}: {culprit} would compute on the host, and cut a tensor's gradient; "
            "use operations on tensors, such as ob.stack for a list of them, or ask for the value "
            "with x.numpy() or x.item()"
        )


def refuse_write_to_copy(caller: FrameType) -> None:
    """For `x.numpy()[0] = 1`, which would change only an array that is dropped at once."""
    match _running(caller.f_code, caller.f_lasti):
        case ast.Call() as call, ast.Subscript(ctx=ast.Store()) as target if target.value is call:
            raise InvalidArgumentError(
                f"at {user_line()}: {ast.unparse(call)} is a copy, so assigning to it would not "
                "change the tensor; assign to the tensor itself"
            )


def _library_function(frame: FrameType | None) -> str | None:
    """The function of NumPy's or SciPy's that the user has called, if `frame` is within one."""
    name = None
    while frame and is_numerical_library(frame):
        path = frame.f_globals["__name__"].split(".")
        if path[:2] == ["numpy", "testing"]:
            return None
        public = itertools.takewhile(lambda part: not part.startswith("_"), path)
        name = ".".join([*public, frame.f_code.co_qualname])
        frame = frame.f_back
    return name


def _computation_at(frame: FrameType) -> str | None:
    """What the frame's line has handed to compiled code, unless that only asks for a value."""
    if is_numerical_library(frame):
        return None
    match _running(frame.f_code, frame.f_lasti)[0]:
        case ast.Subscript(ctx=ast.Store()):
            return "an assignment into an array"
        case ast.Call(func=callee, args=[first, *_]):
            function, name = _value_of(callee, frame), ast.unparse(callee)
            if any(function is convert for convert in (*_CONVERSIONS, *np.sctypeDict.values())):
                return f"{name} of a list" if _is_list(first, frame) else None
            is_method = isinstance(callee, ast.Attribute) and hasattr(np.ndarray, callee.attr)
            return name if is_method or _computes(function) else None
    return None


def _computes(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(function, np.ufunc) or isinstance(owner, np.ufunc | np.ndarray):
        return True
    defined = getattr(function, "__objclass__", function)  # the class of a compiled method
    package = str(getattr(defined, "__module__", "")).partition(".")[0]
    return package in ("cmath", "math", "numpy", "scipy") and function not in _WITHOUT_GRADIENT


def _is_list(node: ast.expr, frame: FrameType) -> bool:
    match node:
        case ast.List() | ast.ListComp() | ast.Tuple() | ast.Call(func=ast.Name("list" | "tuple")):
            return True
        case ast.BinOp(left=left, right=right):
            return _is_list(left, frame) and _is_list(right, frame)
    return isinstance(_value_of(node, frame), list | tuple)


def _value_of(node: ast.expr, frame: FrameType) -> Any:
    """What a name such as `np.linalg.norm` stands for, or None. It runs none of the user's code."""
    match node:
        case ast.Name(id=name):
            code = frame.f_code
            is_local = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
            return (frame.f_locals if is_local else frame.f_globals).get(name)
        case ast.Attribute(value=owner, attr=name):
            return inspect.getattr_static(_value_of(owner, frame), name, None)
        case ast.Subscript(value=owner, slice=ast.Constant(value=key)):
            container = _value_of(owner, frame)
            return container.get(key) if type(container) is dict else None
    return None


@functools.lru_cache(1024)
def _running(code: CodeType, offset: int) -> tuple[ast.AST | None, ast.AST | None]:
    """The call or subscript that an instruction belongs to, and the node around it."""
    _, line, _, column = next(itertools.islice(code.co_positions(), offset // 2, None))
    source = "".join(linecache.getlines(code.co_filename))
    return _nodes_by_end(source).get((line, column), (None, None))


@functools.lru_cache(16)
def _nodes_by_end(source: str) -> dict[tuple[int | None, int | None], tuple[ast.AST, ast.AST]]:
    """Each call and subscript ends with a bracket of its own, so its end identifies it."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file has been edited since it was loaded
        return {}
    return {
        (node.end_lineno, node.end_col_offset): (node, parent)
        for parent in ast.walk(tree)
        for node in ast.iter_child_nodes(parent)
        if isinstance(node, ast.Call | ast.Subscript)
    }
