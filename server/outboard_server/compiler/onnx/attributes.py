"""Binds, checks and meters the attributes of an ONNX node."""

from collections.abc import Mapping

import onnx
from onnx import AttributeProto

from outboard_protocol.errors import DtypeError, quoted
from outboard_server.compiler.graph.footprint import measure_footprint
from outboard_server.compiler.metering import Meter
from outboard_server.compiler.onnx.tensors import dtype_of

_DTYPE_NAMES = {"to", "dtype", "output_dtype", "output_datatype"}
_STRING_CONSTANTS = {"value_string", "value_strings"}
# These estimate Python's objects, and the message and bytes that a translated graph is encoded in.
_BYTES_PER_ATTRIBUTE, _BYTES_PER_ITEM, BYTES_PER_CHARACTER = 700, 100, 5


def bind(node: onnx.NodeProto, of_call: Mapping[str, AttributeProto]) -> dict[str, AttributeProto]:
    """Return a node's attributes, with references to those of its function's call resolved."""
    bound = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            bound[attribute.name] = attribute
        elif attribute.ref_attr_name in of_call:
            bound[attribute.name] = copy = AttributeProto()
            copy.CopyFrom(of_call[attribute.ref_attr_name])
            copy.name = attribute.name
    return {name: value for name, value in bound.items() if not _says_nothing(value, node.op_type)}


def count(node: onnx.NodeProto, of_call: Mapping[str, AttributeProto], meter: Meter) -> None:
    """Meter the copies of a node's attributes that `bind` and translation will make."""
    for own in node.attribute:
        attribute = of_call.get(own.ref_attr_name, own) if own.ref_attr_name else own
        if attribute is not own:
            measure_footprint(attribute.SerializeToString(), AttributeProto, meter)
        items = len(attribute.ints) + len(attribute.floats) + len(attribute.strings)
        text = len(attribute.name) + len(attribute.s) + sum(map(len, attribute.strings))
        meter.take(_BYTES_PER_ATTRIBUTE + _BYTES_PER_ITEM * items + BYTES_PER_CHARACTER * text)


def check_dtypes(attributes: Mapping[str, AttributeProto], place: str) -> None:
    """Refuse an unsupported dtype by its name, since the graph would know only its number."""
    for name, attribute in attributes.items():
        if name in _DTYPE_NAMES and attribute.i:
            dtype_of(attribute.i, f"the result of {place}")
        elif name in _STRING_CONSTANTS:
            raise DtypeError(
                f"{quoted(name)} of {place} has the type string, which is not supported"
            )


def _says_nothing(attribute: AttributeProto, operator: str) -> bool:
    """Return whether this is a tool's note, or an empty text that ONNX Runtime takes as unset."""
    if attribute.name.startswith("__"):
        return True
    may_be_empty = attribute.name == "auto_pad" or operator.startswith("Scatter")
    return may_be_empty and attribute.type == AttributeProto.STRING and not attribute.s
