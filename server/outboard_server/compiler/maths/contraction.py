"""Einstein summation, as a chain of matrix products."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from outboard_kernels.dtypes import computed_in
from outboard_protocol.errors import InvalidArgumentError, ShapeError, quoted
from outboard_server.compiler import primitives as p
from outboard_server.compiler.primitives import Value

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(?:(\.\.\.)([a-zA-Z]*))?")
_CANDIDATES = 32  # A pair is chosen among this many terms, which keeps the search linear.


class _Term(NamedTuple):
    """A tensor with a label on each axis: a letter, or "...N" for the Nth last of an ellipsis."""

    value: Value
    labels: list[str]

    @property
    def extents(self) -> dict[str, int]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def grouped(self, *groups: Sequence[str]) -> Value:
        """Return the tensor with one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        shape = [math.prod(self.extents[label] for label in group) for group in groups]
        return p.reshape(p.transpose(self.value, order), shape)


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """Compute `np.einsum`. An ellipsis that the output lacks is summed over, as in PyTorch."""
    terms, output = _parse(equation, operands)
    extents = _extents(terms)
    dtype = p.common_dtype(operands)
    # A lone product of 16-bit floats already accumulates in 32 bits.
    working = dtype if len(terms) == 2 else computed_in(dtype)
    terms = [
        _diagonal(_squeezed(term._replace(value=term.value.astype(working)))) for term in terms
    ]

    uses = Counter(itertools.chain(output, *(term.labels for term in terms)))
    terms = [_summed(term, {label for label in term.labels if uses[label] == 1}) for term in terms]
    while len(terms) > 1:
        pairs = itertools.combinations(range(min(len(terms), _CANDIDATES)), 2)
        first, second = min(pairs, key=lambda pair: _cost(terms[pair[0]], terms[pair[1]], uses))
        a, b = terms[first], terms.pop(second)
        terms[first] = _contracted(a, b, uses)
        uses.subtract(label for label in a.labels if label in b.labels)

    result = terms[0].grouped(*([label] for label in output if label in terms[0].labels))
    return p.reshape(result, [extents[label] for label in output]).astype(dtype)


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[_Term], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    inputs = left.split(",")
    if len(inputs) != len(operands):
        raise InvalidArgumentError(
            f"{quoted(equation)} is for {len(inputs)} operand(s), and got {len(operands)}"
        )
    terms = []
    for subscripts, x in zip(inputs, operands, strict=True):
        labels = _labels(subscripts, x.ndim - len(subscripts.replace("...", "")))
        if len(labels) != x.ndim:
            raise ShapeError(f"the subscripts {quoted(subscripts)} do not match the axes of {x}")
        terms.append(_Term(x, labels))

    counts = Counter(label for term in terms for label in term.labels)
    letters = sorted(label for label in counts if label.isalpha())
    implicit = "..." + "".join(letter for letter in letters if counts[letter] == 1)
    output = _labels(right if arrow else implicit, len(counts) - len(letters))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise InvalidArgumentError(
            f"the output of {quoted(equation)} may name only the operands' axes, each once"
        )
    return terms, output


def _labels(subscripts: str, ellipsis_rank: int) -> list[str]:
    match = _SUBSCRIPTS.fullmatch(subscripts)
    if match is None:
        raise InvalidArgumentError(
            f"subscripts are letters and at most one '...', not {quoted(subscripts)}"
        )
    before, ellipsis, after = match.groups("")
    unnamed = [f"...{n}" for n in range(ellipsis_rank, 0, -1)] if ellipsis else []
    return [*before, *unnamed, *after]


def _extents(terms: Sequence[_Term]) -> dict[str, int]:
    widest: dict[str, _Term] = {}
    for term in terms:
        for label, extent in zip(term.labels, term.value.shape, strict=True):
            if extent != term.extents[label]:
                raise ShapeError(f"the axes {label!r} of {term.value} must have equal extents")
            if label not in widest or widest[label].extents[label] == 1:
                widest[label] = term
            elif extent not in (1, widest[label].extents[label]):
                raise ShapeError(
                    f"{widest[label].value} and {term.value} disagree on the axis {label[:3]!r}"
                )
    return {label: term.extents[label] for label, term in widest.items()}


def _squeezed(term: _Term) -> _Term:
    """Drop a term's axes of extent 1, which broadcast just as absent axes do."""
    return _Term(p.squeeze(term.value), [name for name in term.labels if term.extents[name] != 1])


def _diagonal(term: _Term) -> _Term:
    """Take the diagonal along each repeated label, so that every label occurs once."""
    x, labels = term
    for label, count in Counter(labels).items():
        if count > 1:
            axes = [axis for axis, name in enumerate(labels) if name == label]
            extent = term.extents[label]
            x = p.moveaxis(x, axes, range(count))
            cube = x.reshape(extent**count, *x.shape[count:])
            x = p.slice_along(cube, 0, None, None, sum(extent**k for k in range(count)))
            labels = [label, *(name for name in labels if name != label)]
    return _Term(x, labels)


def _summed(term: _Term, labels: Collection[str]) -> _Term:
    if not labels:
        return term
    wide = term.value.astype(computed_in(term.value.dtype))
    total = wide.sum([term.labels.index(label) for label in labels])
    return _Term(total, [label for label in term.labels if label not in labels])


def _inner(a: _Term, b: _Term, uses: Mapping[str, int]) -> list[str]:
    """Return the labels that only these two terms have."""
    return [label for label in a.labels if label in b.labels and uses[label] == 2]


def _cost(a: _Term, b: _Term, uses: Mapping[str, int]) -> int:
    """Return how many more elements there are after the product than before it."""
    inner = _inner(a, b, uses)
    kept = (extent for label, extent in (a.extents | b.extents).items() if label not in inner)
    return math.prod(kept) - a.value.size - b.value.size


def _contracted(a: _Term, b: _Term, uses: Mapping[str, int]) -> _Term:
    inner = _inner(a, b, uses)
    batch = [label for label in a.labels if label in b.labels and label not in inner]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.grouped(batch, rows, inner), b.grouped(batch, inner, columns)
    labels, extents = batch + rows + columns, a.extents | b.extents
    product = left @ right if inner else left * right
    return _Term(p.reshape(product, [extents[label] for label in labels]), labels)
