"""Random damage to bytes, arrays, protobuf messages and graphs. `rng` is a `random.Random`."""

import contextlib
import math
import re
from dataclasses import dataclass

import numpy as np

from outboard_protocol.v1 import graph_pb2
from support.table import ALL, FLOATS

EXTREMES = (2**15, 10**6, 2**31 - 1, 2**31, 2**32, 2**40, 2**56, 2**62, 2**63 - 1)
INTEGERS = (*range(-3, 8), 0, 0, 1, -1, 16, 17, 100, *EXTREMES, *(-n - 1 for n in EXTREMES))
REALS = (0.0, -0.0, 0.5, 1.0, -1.0, 2.5, 1e-45, 1e-310, 1e9, 1e19, -1e19, 1e39, 1e308)
REALS += (math.inf, -math.inf, math.nan)
TEXTS = ("", "w", "@w", "@", "@absent", "%0", "f", "model", "cpu", "cuda:7", "../x", "a/b", "\0")
TEXTS += ("é\n😀", "{0}%s", "x" * 2000, "...->...", "ii,i->", "9" * 30)
DTYPE_CODES = tuple(graph_pb2.Dtype.values())


def damage_bytes(data, rng):
    start = rng.randint(0, len(data))
    end = start + rng.choice((0, 1, 1, 1, 4, len(data)))
    insert = rng.choice((b"", b"\xff" * 9, data[start:end] * 2, rng.randbytes(1), rng.randbytes(4)))
    return data[:start] + insert + data[end:]


def damage_array(array, rng):
    """Another dtype, another shape or other values, and still small."""
    array, shape = np.array(array), list(array.shape)
    with np.errstate(all="ignore"):
        match rng.randrange(7):
            case 0:
                return array.astype(rng.choice(ALL))
            case 1 | 2 | 3 if array.size:
                value = np.array(rng.choice(REALS if array.dtype in FLOATS else INTEGERS))
                where = rng.choice((slice(None), rng.randrange(array.size)))
                array.flat[where] = value.astype(array.dtype)
                return array
            case 4 | 5 if shape:
                shape[rng.randrange(len(shape))] = rng.choice((0, 0, 1, 2, 7))
            case _:
                shape = rng.choice(([], [array.size], [1, *shape], shape[1:], shape[::-1], [0]))
    return np.resize(array, shape)


def damage_message(message, rng):
    """Set, clear, repeat or drop one field, at any depth."""
    if not message.DESCRIPTOR.fields:
        return
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.6 else message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if rng.random() < 0.1:
        message.ClearField(field.name)
        return
    with contextlib.suppress(ValueError):  # a number that the field cannot hold
        if field.message_type and field.message_type.GetOptions().map_entry:
            _damage_map(value, field.message_type, rng)
        elif hasattr(value, "append"):
            _damage_list(value, field, rng)
        elif field.message_type:
            value.SetInParent()
            damage_message(value, rng)
        else:
            setattr(message, field.name, _scalar(field, rng, value))


def _damage_map(entries, entry_type, rng):
    key_field, value_field = entry_type.fields
    key = rng.choice([*sorted(entries), _scalar(key_field, rng)])
    if value_field.message_type:
        damage_message(entries[key], rng)
    else:
        entries[key] = _scalar(value_field, rng)


def _damage_list(items, field, rng):
    if not items:
        items.add() if field.message_type else items.append(_scalar(field, rng))
    position = rng.randrange(len(items))
    match rng.randrange(6):
        case 0:
            del items[position]
        case 1:
            items.append(items[position])
        case _ if field.message_type:
            damage_message(items[position], rng)
        case _:
            items[position] = _scalar(field, rng, items[position])


def _scalar(field, rng, old=b""):
    match field.type:
        case field.TYPE_BOOL:
            return not old
        case field.TYPE_STRING:
            return rng.choice(TEXTS)
        case field.TYPE_BYTES:
            return damage_bytes(old, rng)
        case field.TYPE_DOUBLE | field.TYPE_FLOAT:
            return rng.choice(REALS)
        case field.TYPE_ENUM:
            return rng.choice([*field.enum_type.values_by_number, 99])
    return rng.choice(INTEGERS)


@dataclass
class Step:
    """A graph with all that it takes to run."""

    graph: graph_pb2.Graph
    constants: list[np.ndarray]
    feeds: list[np.ndarray]


class StepMutator:
    """Knows each operator's attributes, so that most damage gets past the first checks."""

    def __init__(self, operators):
        self._attributes = {
            (o.domain, o.name): re.findall(r"(\w+): (.*?)(?=, \w+: |\)$)", o.signature)
            for o in operators
        }
        self._operators = sorted(self._attributes)

    def damage(self, step, target, rng):
        """Mostly at nodes of the operator `target`, which is the one that the step is about."""
        nodes = list(_nodes(step.graph))
        aimed = [node for node in nodes if f"{node.domain}.{node.operator}" == target]
        node = rng.choice(aimed if aimed and rng.random() < 0.8 else nodes or [graph_pb2.Node()])
        arrays = rng.choice([kind for kind in (step.feeds, step.constants) if kind] or [None])
        declared = self._attributes.get((node.domain, node.operator))
        match rng.randrange(20):
            case 0:
                node.domain, node.operator = rng.choice(self._operators)
                if rng.random() < 0.8:
                    node.ClearField("attributes")
            case 1:
                _rewire(node, nodes, rng)
            case 2:
                damage_message(rng.choice((node, step.graph)), rng)
            case 3 | 4 if arrays:
                _resize_everywhere(step, rng)
            case 5 | 6 if step.feeds:
                _inflate_feeds(step, rng)
            case choice if choice < 14 and declared:
                _set_attribute(node, *rng.choice(declared), step, rng)
            case _ if arrays:
                position = rng.randrange(len(arrays))
                arrays[position] = damage_array(arrays[position], rng)


def _set_attribute(node, name, kind, step, rng):
    kind = rng.choice(kind.partition(" = ")[0].split(" or "))
    attribute = node.attributes[name]
    if kind == "graph" or (attribute.WhichOneof("value") and rng.random() < 0.2):
        damage_message(attribute, rng)
    elif kind in ("ints", "floats", "strs"):
        field, choices = {
            "ints": (attribute.integers, INTEGERS),
            "floats": (attribute.reals, REALS),
            "strs": (attribute.texts, TEXTS),
        }[kind]
        if not field.values or rng.random() < 0.3:
            field.values[:] = [rng.choice(choices)] * rng.randrange(5)
        else:
            field.values[rng.randrange(len(field.values))] = rng.choice(choices)
    elif kind == "tensor":
        attribute.constant = len(step.constants)
        step.constants.append(damage_array(np.arange(3).astype(rng.choice(ALL)), rng))
    elif kind == "float":
        attribute.real = rng.choice(REALS)
    elif kind == "str" or kind.startswith("'"):
        attribute.text = rng.choice(TEXTS) if kind == "str" else kind.strip("'")
    else:
        attribute.integer = rng.choice(DTYPE_CODES if kind == "dtype" else INTEGERS)


def _nodes(graph):
    for node in graph.nodes:
        yield node
        for name in sorted(node.attributes):
            yield from _nodes(node.attributes[name].graph)


def _resize_everywhere(step, rng):
    """Change one extent, or one dtype, in all the tensors that share it, so that they still fit."""
    model = rng.choice(step.feeds + step.constants)
    old, new, dtype = rng.choice(model.shape or [1]), rng.choice((0, 0, 1)), rng.choice(ALL)
    changes_dtype = rng.random() < 0.4
    for arrays in (step.feeds, step.constants):
        for position, array in enumerate(arrays):
            if not changes_dtype:
                arrays[position] = np.resize(array, [new if n == old else n for n in array.shape])
            elif array.dtype == model.dtype:
                with np.errstate(all="ignore"):
                    arrays[position] = array.astype(dtype)


def _inflate_feeds(step, rng):
    """Have the graph make one extent of its feeds huge, and perhaps another 0, before all else."""
    extents = sorted({extent for feed in step.feeds for extent in feed.shape}) or [1]
    changes = {rng.choice([*extents, None]): 0, rng.choice(extents): rng.choice(EXTREMES[:6])}
    nodes = []
    for port, feed in zip(step.graph.inputs, step.feeds, strict=False):
        shape = np.array([changes.get(extent, extent) for extent in feed.shape], np.int64)
        if feed.size and feed.ndim:
            for name, array in (("%element", np.array(feed.flat[0])), ("%shape", shape)):
                nodes.append(graph_pb2.Node(domain="onnx", operator="Constant", outputs=[name]))
                nodes[-1].attributes["value"].constant = len(step.constants)
                step.constants.append(array)
            ports = {"inputs": ["%element", "%shape"], "outputs": [port.name]}
            nodes.append(graph_pb2.Node(domain="onnx", operator="Expand", **ports))
    for node in reversed(nodes):
        step.graph.nodes.insert(0, node)


def _rewire(node, nodes, rng):
    names = ["", "@w", *(name for other in nodes for name in (*other.inputs, *other.outputs))]
    ports = rng.choice((node.inputs, node.inputs, node.outputs))
    name = rng.choice([*names, "@canary"] if ports is node.inputs else names)
    position = rng.randint(0, len(ports))
    if position < len(ports) and rng.random() < 0.3:
        del ports[position]
    elif position < len(ports):
        ports[position] = name
    else:
        ports.append(name)
