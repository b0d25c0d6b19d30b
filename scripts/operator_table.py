"""Writes docs/reference/graph-operators.md from what a server of this checkout lists."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

import outboard as ob

PAGE = Path(__file__).parents[1] / "docs/reference/graph-operators.md"

INTRODUCTION = """\
# Operators

`python scripts/operator_table.py` generates this page from `client.operators()`.

Every operator runs on a CPU and on a GPU, and has gradients wherever its result is differentiable.
A signature lists inputs, then attributes after `;`. An input with `?` is optional, and one with `*`
repeats. An attribute that is not listed is refused, unless it cannot change the result.
"""
DOMAINS = {
    "onnx": (
        "ONNX",
        "A plain name has the semantics of the latest opset, and `Name@N` those of the opsets up "
        "to N. [Loading a model](../guides/use-an-onnx-model.md) picks the right one.",
    ),
    "caffe2": ("Caffe2", "Names and arguments are those of Caffe2 1.10."),
    "outboard": ("Outboard", "What the SDK needs beyond ONNX's operators."),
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
    yield "### Others of ONNX\n"
    yield f"Expanded by ONNX's definitions, if those need only the above: {', '.join(expanded)}.\n"
    yield f"Refused when a model is loaded: {', '.join(refused)}.\n"
    yield "`SplitToSequence` is accepted if only `SequenceAt` reads its result.\n"


if __name__ == "__main__":
    with ob.embedded(device="cpu") as client:
        PAGE.write_text(render(client.operators()), encoding="utf-8")
