"""Decides what an ONNX operator means at an opset: one of ours, or a function of others."""

import functools
from collections.abc import Iterable, Sequence

import onnx
from onnx.defs import OpSchema

from outboard_protocol.errors import GraphError
from outboard_server.compiler.operators import all_operators

OLDEST = 7
OUR_DOMAINS = {"": "onnx", "com.microsoft": "microsoft"}  # by their names in a file
# onnx raises these for a node that it makes no sense of.
REFUSALS = (
    onnx.checker.ValidationError, onnx.shape_inference.InferenceError, IndexError, RuntimeError,
    ValueError,
)  # fmt: skip


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def versions_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    versions = {domain_of(opset.domain): opset.version for opset in imports}
    newest = onnx.defs.onnx_opset_version()
    if not 0 < versions.get("", newest) <= newest:
        raise GraphError(
            f"the model has opset {versions['']}, and the server knows {OLDEST} to {newest}"
        )
    return {domain: version for domain, version in versions.items() if 0 < version < 2**31}


# onnx copies a schema of kilobytes on each look-up, and every node keeps its schema.
_get_schema = functools.lru_cache(1024)(onnx.defs.get_schema)


def find_schema(domain: str, name: str, version: int) -> OpSchema | None:
    try:
        return _get_schema(name, version, domain)
    except onnx.defs.SchemaError:
        return None


def find_ours(domain: str, name: str, version: int) -> str | None:
    """Return the name of our operator for an opset. "Name@N" serves the opsets up to N."""
    # An older opset is served only if the operator has not changed since.
    if not domain and version < OLDEST:
        then, later = find_schema("", name, version), find_schema("", name, OLDEST)
        if not (then and later and then.since_version == later.since_version):
            return None
    forms = _forms(OUR_DOMAINS[domain]).get(name, {}) if domain in OUR_DOMAINS else {}
    return forms.get(min((last for last in forms if last >= version), default=0))


@functools.cache
def _forms(domain: str) -> dict[str, dict[float, str]]:
    """Return each operator's registered names in a domain, by the last opset that they serve."""
    forms: dict[str, dict[float, str]] = {}
    for operator in all_operators():
        if operator.domain == domain:
            name, _, last = operator.name.partition("@")
            forms.setdefault(name, {})[float(last or "inf")] = operator.name
    return forms


def fixed_body(schema: OpSchema, version: int) -> onnx.FunctionProto:
    chosen = _nearest(schema.function_opset_versions, version)  # type: ignore[attr-defined]
    serialized = schema.get_function_with_opset_version(chosen)  # type: ignore[attr-defined]
    return onnx.FunctionProto.FromString(serialized)


def body_for(
    schema: OpSchema, version: int, node: onnx.NodeProto, types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto | None:
    """Return the function body for these attributes and input types, if onnx can build it."""
    versions = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    try:
        serialized = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            _nearest(versions, version),
            node.SerializeToString(),
            [kind.SerializeToString() for kind in types],
        )
    except REFUSALS:
        return None
    body = onnx.FunctionProto.FromString(serialized)
    return body if body.node else None


def _nearest(versions: Sequence[int], version: int) -> int:
    return max((known for known in versions if known <= version), default=min(versions))
