"""The `@operator` decorator, which reads an operator's interface from its signature.

Positional parameters are inputs: `Value`, or `Operand` to take a Python number as it is. One that
may be None is optional, and `*inputs` takes any number. Keyword-only parameters are attributes,
checked against their annotations, except these two, which the lowering supplies:

    output_count: int    how many outputs the node names
    scope: Scope         the names in force, for operators that run subgraphs

`**given: Unpack[...]` has an optional attribute for each key of a TypedDict. With another
annotation it takes attributes of any name, and must itself refuse those that mean nothing.

The result is a value, or a sequence of them of which a node may name only the first few.
"""

import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from outboard_protocol import wire
from outboard_protocol.errors import GraphError, quoted, suggestion
from outboard_server.compiler.graph.module import ForeignRead, Graph
from outboard_server.compiler.primitives import Value, require_tensors, strong

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Texts: TypeAlias = tuple[str, ...]

_Lower = TypeVar("_Lower", bound=Callable[..., Value | Sequence[Value]])
_SUPPLIED = ("output_count", "scope")
_TYPE_NAMES = {Ints: "ints", Floats: "floats", Texts: "strs", np.ndarray: "tensor", Graph: "graph"}
_operators: dict[str, dict[str, "Operator"]] = {}
_tolerated: set[tuple[str, str]] = set()


class Operator:
    """A registered operator: the function that lowers it, and the interface that it checks."""

    def __init__(
        self,
        domain: str,
        name: str,
        lower: Callable[..., Any],
        *,
        doc: str = "",
        differentiates: bool = False,
        tells_presence: bool = False,
        random: bool = False,
        aliases: bool = False,
        takes_sequences: bool = False,
        reads_foreign: Callable[..., ForeignRead] | None = None,
    ) -> None:
        """Wrap `lower`. `doc` replaces its docstring, and `random` lets it call `next_draw`."""
        self.domain = domain
        self.name = name
        self.documentation = doc or inspect.getdoc(lower) or ""
        self.differentiates = differentiates
        self.tells_presence = tells_presence  # If true, it says which gradients are absent.
        self.is_random = random
        self.aliases = aliases  # If true, its results are its inputs themselves, not copies.
        self.reads_foreign = reads_foreign  # If given, it makes that from a node's attributes.
        self._lower = lower
        parameters = inspect.signature(lower).parameters
        self._inputs = [p for p in parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
        self._rest = next((p for p in parameters.values() if p.kind == p.VAR_POSITIONAL), None)
        self._supplied = [name for name in _SUPPLIED if name in parameters]
        self._attributes = {
            name: p
            for name, p in parameters.items()
            if p.kind == p.KEYWORD_ONLY and name not in _SUPPLIED
        }
        self._others = next((p for p in parameters.values() if p.kind == p.VAR_KEYWORD), None)
        if self._others and typing.get_origin(self._others.annotation) is typing.Unpack:
            self._attributes |= _keys_of(*typing.get_args(self._others.annotation))
            self._others = None
        # An operator that runs a graph only passes its inputs on to it.
        runs_graph = any(p.annotation is Graph for p in self._attributes.values())
        self._takes_sequences = takes_sequences or runs_graph
        self._takes_weak = any(
            float in typing.get_args(p.annotation) for p in [*self._inputs, self._rest] if p
        )

    @property
    def signature(self) -> str:
        inputs = [p.name + ("?" if _is_optional(p) else "") for p in self._inputs]
        if self._rest:
            inputs.append(f"*{self._rest.name}")
        attributes = [
            f"{name}: {_describe(p.annotation)}"
            + ("" if p.default is p.empty else f" = {p.default!r}")
            for name, p in self._attributes.items()
        ]
        if self._others:
            attributes.append(f"**{self._others.name}")
        if self.is_random:
            attributes.append("seed: int = None")
        return f"({'; '.join(', '.join(part) for part in (inputs, attributes) if part)})"

    def check_inputs(self, names: Sequence[str]) -> None:
        if len(names) > len(self._inputs) and not self._rest:
            raise GraphError(f"got {len(names)} inputs, but takes {self.signature}")
        for index, parameter in enumerate(self._inputs):
            if not _is_optional(parameter) and not any(names[index : index + 1]):
                raise GraphError(f"the input {parameter.name!r} is missing from {self.signature}")
        takes_gaps = self._rest and _is_optional(self._rest)
        if not takes_gaps and not all(names[len(self._inputs) :]):
            raise GraphError("an input has no name")

    def check_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        checked = {}
        for name, value in given.items():
            if name not in self._attributes and (self.domain, name) in _tolerated:
                continue
            declared = self._attributes.get(name, self._others)
            if declared is None:
                raise unknown_attribute(name, self._attributes)
            checked[name] = checked_attribute(name, value, declared.annotation)
        for name, parameter in self._attributes.items():
            if parameter.default is parameter.empty and name not in given:
                raise GraphError(f"the attribute {name!r} is missing from {self.signature}")
        return checked

    def lower(
        self, inputs: Sequence[Value | None], attributes: Mapping[str, Any], **supplied: Any
    ) -> Sequence[Value]:
        if not self._takes_sequences:
            require_tensors(inputs, "its inputs")
        if not self._takes_weak:
            inputs = [value if value is None else strong(value) for value in inputs]
        result = self._lower(*inputs, **attributes, **{n: supplied[n] for n in self._supplied})
        return [result] if isinstance(result, Value) else result


def operator(domain: str, *names: str, **options: Any) -> Callable[[_Lower], _Lower]:
    """Register a lowering under one or more names. The options are those of `Operator`."""

    def register(lower: _Lower) -> _Lower:
        catalogue = _operators.setdefault(domain, {})
        for name in names:
            assert name not in catalogue, f"{domain}.{name} is defined twice"
            catalogue[name] = Operator(domain, name, lower, **options)
        return lower

    return register


def tolerate(domain: str, *names: str) -> None:
    """Let a domain's operators ignore these attributes, which cannot change their results."""
    _tolerated.update((domain, name) for name in names)


def find_operator(domain: str, name: str) -> Operator:
    if domain not in _operators:
        raise GraphError(f"there is no domain {quoted(domain)}; use {', '.join(_operators)}")
    if name not in _operators[domain]:
        hint = suggestion(name, _operators[domain])
        raise GraphError(f"the domain {domain!r} has no operator {quoted(name)}{hint}")
    return _operators[domain][name]


def all_operators() -> list[Operator]:
    found = (operator for catalogue in _operators.values() for operator in catalogue.values())
    return sorted(found, key=lambda operator: (operator.domain, operator.name))


def unknown_attribute(name: str, known: Iterable[str]) -> GraphError:
    return GraphError(f"has no attribute {quoted(name)}{suggestion(name, known)}")


def checked_attribute(name: str, value: Any, annotation: Any) -> Any:
    converted = _convert(value, annotation)
    if converted is None:
        raise GraphError(
            f"the attribute {quoted(name)} must be {_describe(annotation)}, not {_show(value)}"
        )
    return converted


def _is_optional(operand: inspect.Parameter) -> bool:
    return type(None) in typing.get_args(operand.annotation)


def _keys_of(typed_dict: type) -> dict[str, inspect.Parameter]:
    return {
        name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in typing.get_type_hints(typed_dict).items()
    }


def _alternatives(annotation: Any) -> list[Any]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    choices = typing.get_args(annotation) if is_union else [annotation]
    return [choice for choice in choices if choice is not type(None)]


def _convert(value: Any, annotation: Any) -> Any:
    """Return an attribute from the wire as the annotated type, or None if it is not one."""
    for kind in _alternatives(annotation):
        if typing.get_origin(kind) is Literal:
            if isinstance(value, str | int) and value in typing.get_args(kind):
                return value
        elif typing.get_origin(kind) is tuple:
            if isinstance(value, tuple):
                items = tuple(_convert(item, typing.get_args(kind)[0]) for item in value)
                if None not in items:
                    return items
        elif isinstance(value, kind):
            return value
        elif isinstance(value, int) and kind in (bool, float, np.dtype):
            return wire.decode_dtype(value) if kind is np.dtype else kind(value)
    return None


def _describe(annotation: Any) -> str:
    return " or ".join(
        " or ".join(map(repr, typing.get_args(kind)))
        if typing.get_origin(kind) is Literal
        else _TYPE_NAMES.get(kind, kind.__name__)
        for kind in _alternatives(annotation)
    )


def _show(value: Any) -> str:
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, tuple):
        return f"a list of {len(value)}"
    return repr(value) if isinstance(value, int | float) else f"a {_TYPE_NAMES[type(value)]}"
