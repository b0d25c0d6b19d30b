"""The named inputs and outputs of a model or a saved function."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from outboard_protocol import wire
from outboard_protocol.errors import DtypeError, InvalidArgumentError, ShapeError, quoted
from outboard_protocol.v1.functions_pb2 import Interface, Tree
from outboard_protocol.v1.models_pb2 import ModelDescription
from outboard_server.service.inference.messages import DATATYPE_OF


class Port(NamedTuple):
    """An input or an output. None stands for what is not declared, and -1 for any length."""

    dtype: np.dtype | None = None
    shape: tuple[int, ...] | None = None

    def check(self, name: str, array: np.ndarray) -> None:
        if self.dtype is not None and self.dtype != array.dtype:
            expected, got = DATATYPE_OF[self.dtype], DATATYPE_OF[array.dtype]
            raise DtypeError(f"the input {quoted(name)} must be {expected}, not {got}")
        if (shape := self.shape) is not None and not (
            len(shape) == array.ndim
            and all(a in (-1, b) for a, b in zip(shape, array.shape, strict=True))
        ):
            message = (
                f"the input {quoted(name)} must have the shape {list(shape)}, "
                f"not {list(array.shape)}"
            )
            if -1 not in shape and shape[1:] == array.shape[1:] and len(shape) == array.ndim:
                message += "; its number of rows was fixed when it was saved or exported"
            raise ShapeError(message)


class Signature(NamedTuple):
    inputs: dict[str, Port]
    optional_inputs: dict[str, Port]
    outputs: dict[str, Port]
    # These outputs were Python values when a function was saved. Its graph gives all the others.
    constants: Mapping[str, np.ndarray] = MappingProxyType({})

    @property
    def computed(self) -> list[str]:
        """The names of the graph's outputs, in its order."""
        return [name for name in self.outputs if name not in self.constants]

    def bind(self, given: Mapping[str, np.ndarray], may_read: bool) -> dict[str, np.ndarray]:
        """Check a request's inputs, and put them in the order of the ports."""
        # Any default may be a weight, and whoever could replace some could work out the others.
        ports = self.inputs | self.optional_inputs if may_read else self.inputs
        for name in given:
            if name not in ports:
                raise InvalidArgumentError(
                    f"there is no input {quoted(name)}; the inputs are {_listed(self.inputs)}"
                )
            ports[name].check(name, given[name])
        if missing := {name: port for name, port in self.inputs.items() if name not in given}:
            raise InvalidArgumentError(f"the request lacks the input {_listed(missing)}")
        return {name: given[name] for name in ports if name in given}

    def select(self, names: list[str]) -> list[str]:
        """Check the names of the outputs that a request asks for. No name means all."""
        for name in names:
            if name not in self.outputs:
                raise InvalidArgumentError(
                    f"there is no output {quoted(name)}; the outputs are {_listed(self.outputs)}"
                )
        return names or list(self.outputs)


def of_model(description: ModelDescription) -> Signature:
    optional = _declared(item.port for item in description.optional_inputs)
    return Signature(_declared(description.inputs), optional, _declared(description.outputs))


def of_function(interface: Interface) -> Signature:
    """Inputs are named after parameters, and outputs after the keys of a dict, or else "output"."""
    inputs = {name: port_of(spec, interface) for name, spec in example_inputs(interface).items()}
    results = _named(interface.results, "output", with_constants=True)
    constants = {name: _as_array(leaf.fixed) for name, leaf in results.items() if leaf.fixed}
    known = {name: Port(array.dtype, array.shape) for name, array in constants.items()}
    return Signature(inputs, {}, dict.fromkeys(results, Port()) | known, constants)


def port_of(example: wire.HasSpec, interface: Interface) -> Port:
    """Return what a function takes or gives where it was saved with this tensor."""
    shape = tuple(example.shape)
    return Port(example.dtype, shape if interface.needs_exact_shapes else (-1,) * len(shape))


def example_inputs(interface: Interface) -> dict[str, wire.TensorSpec]:
    """Return the specs of the arguments that a function was saved with."""
    number = wire.TensorSpec(np.dtype(np.float64), ())
    return {
        name: number if leaf.weak_float else wire.decode_spec(leaf.tensor)
        for name, leaf in _named(interface.arguments, "input").items()
    }


def _declared(ports: Iterable[ModelDescription.Port]) -> dict[str, Port]:
    declared = {}
    for port in ports:
        shape = tuple(axis.length if axis.HasField("length") else -1 for axis in port.shape)
        dtype = wire.decode_dtype(port.dtype) if port.dtype else None
        declared[port.name] = Port(dtype, shape if port.has_shape else None)
    return declared


def _named(tree: Tree, root: str, with_constants: bool = False) -> dict[str, Tree]:
    """Return the tree's tensors by their paths, such as "batch.image" or "output.0"."""
    named: dict[str, Tree] = {}
    repeats = Counter[str]()
    for path, leaf in _leaves(tree, () if tree.HasField("dict") or tree.tuple.names else (root,)):
        if leaf.HasField("fixed") and (leaf.fixed in ("", "null") or not with_constants):
            continue
        name = plain = ".".join(path)
        while name in named:  # The keys 1 and "1" have one path, for example.
            repeats[plain] += 1
            name = f"{plain}#{repeats[plain] + 1}"
        named[name] = leaf
    return named


def _as_array(fixed: str) -> np.ndarray:
    """Return a Python value as a tensor. What is not made of numbers is BYTES."""
    value = json.loads(fixed)
    if not isinstance(value, str):
        with contextlib.suppress(ValueError):  # A ragged list has no shape.
            if (array := np.array(value)).dtype.kind in "biuf":
                return array
        value = fixed
    return np.array(value.encode(errors="replace"), object)


def _leaves(tree: Tree, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Tree]]:
    match kind := tree.WhichOneof("kind"):
        case "tensor" | "weak_float" | "fixed":
            yield path, tree
        case "tuple" | "list":
            names = dict(enumerate(tree.tuple.names))
            for position, item in enumerate(getattr(tree, kind).items):
                yield from _leaves(item, (*path, names.get(position, str(position))))
        case "dict":
            for key, item in zip(tree.dict.items[::2], tree.dict.items[1::2], strict=False):
                yield from _leaves(item, (*path, _text(key)))


def _text(key: Tree) -> str:
    if key.HasField("tuple"):
        return ".".join(map(_text, key.tuple.items))
    return json.loads(key.fixed) if key.fixed.startswith('"') else key.fixed


def _listed(ports: Mapping[str, Port]) -> str:
    return ", ".join(map(quoted, ports)) or "none"
