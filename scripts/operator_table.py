"""Writes docs/reference/graph-operators.md from what a server of this checkout lists."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

import outboard as ob

PAGE = Path(__file__).parents[1] / "docs/reference/graph-operators.md"

INTRODUCTION = """\
# Graph operators

A graph that a client sends to the server is made of operators, and this page lists them all. Use it
to see whether an ONNX model or a Caffe2 net will run, or to look up an operator that an error or a
profile names. In Python you call [tensor functions](tensor-functions.md), which record these
operators for you.

Every operator is written for both the CPU and the GPU, and has gradients wherever its result is
differentiable. A signature lists the inputs first, and the attributes after a `;`. An input with
`?` is optional, and one with `*` repeats. An attribute that is not listed is refused, unless it
cannot change the result.

`python scripts/operator_table.py` generates this page from `client.operators()`.
"""
DOMAINS = {
    "onnx": (
        "ONNX",
        "A plain name has the semantics of the latest opset. `Name@N` has those of the opsets up "
        "to N. Outboard picks the right one when it "
        "[loads a model](../guides/use-an-onnx-model.md).",
    ),
    "microsoft": (
        "ONNX Runtime",
        "A file has these in the domain `com.microsoft`. "
        "[ONNX Runtime's tools](onnx-support.md#files-from-onnx-runtimes-tools) write them.",
    ),
    "caffe2": ("Caffe2", "The names and arguments are those of Caffe2 1.10."),
    "outboard": ("Outboard", "The Python client uses these where ONNX has no such operator."),
}


def render(operators: Sequence[ob.OperatorInfo]) -> str:
    lines = [INTRODUCTION]
    for domain, (title, remark) in DOMAINS.items():
        listed = [operator for operator in operators if operator.domain == domain]
        lines += [f"## {title}\n", f"{remark}\n", "| Operator | Signature | Result |"]
        lines += ["| --- | --- | --- |", *map(_row, listed), ""]
        if domain == "onnx":
            lines += _rest_of_onnx({operator.name for operator in listed})
    return "\n".join(lines)


def _row(operator: ob.OperatorInfo) -> str:
    summary = " ".join(itertools.takewhile(bool, operator.documentation.splitlines()))
    cells = [f"`{operator.name}`", f"`{operator.signature}`", summary]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _rest_of_onnx(ours: set[str]) -> Iterator[str]:
    expanded: list[str] = []
    refused: list[str] = []
    for schema in sorted(onnx.defs.get_all_schemas(), key=lambda schema: schema.name):
        if not schema.domain and schema.name not in ours and not schema.deprecated:
            has_body = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
            (expanded if has_body else refused).append(f"`{schema.name}`")
    yield "### Other ONNX operators\n"
    yield (
        "ONNX defines the following in terms of other operators. They work if that definition "
        f"needs only those above: {', '.join(expanded)}.\n"
    )
    yield f"A model that uses any of these is refused when it is loaded: {', '.join(refused)}.\n"


if __name__ == "__main__":
    with ob.embedded(device="cpu") as client:
        PAGE.write_text(render(client.operators()), encoding="utf-8")
