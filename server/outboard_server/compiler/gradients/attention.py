"""The gradient of attention is a primitive too. Higher orders come from the composition."""

from collections.abc import Sequence

from outboard_kernels.attention import Scoring, named
from outboard_server.compiler import primitives as p
from outboard_server.compiler.gradients.backward import gradients
from outboard_server.compiler.gradients.rules import SEVERAL_RULES, Partials
from outboard_server.compiler.maths.attention import Attention
from outboard_server.compiler.primitives import Value

_DIFFERENTIABLE = ("q", "k", "v", "bias")  # in the order of the gradient's results


def _attention(
    seeds: Sequence[Value | None],
    ys: list[Value],
    is_wanted: list[bool],
    *operands: Value,
    given: Sequence[str],
    scoring: Scoring,
    **_: object,
) -> Partials:
    if (g := seeds[0]) is None:
        return []
    of_bias = bool(named(given, is_wanted).bias)
    found = p.attention_gradient(ys, g, named(given, operands), scoring, of_bias)
    return list(map(dict(zip(_DIFFERENTIABLE, found, strict=False)).get, given))


def _attention_gradient(
    seeds: Sequence[Value | None],
    ys: list[Value],
    is_wanted: list[bool],
    _out: Value,
    _log_sums: Value,
    *operands: Value,
    given: Sequence[str],
    scoring: Scoring,
    **_: object,
) -> Partials:
    """Differentiate the composition twice. It needs neither of attention's results."""
    g, *copies = map(p.copy, operands)  # Each copy has a gradient apart from the others'.
    x = named(given, copies)
    inputs = {name: x.given[name] for name in _DIFFERENTIABLE if name in given}
    composition = Attention(x, scoring, x.q.dtype)
    weights = composition.weights()
    # Asking for the weights' gradient too keeps the composition from being taken for attention.
    firsts = gradients([composition.weighted(weights)], [g], [*inputs.values(), weights])
    seeded = {y: seed for y, seed in zip(firsts, seeds, strict=False) if seed is not None}
    of_g, *seconds = gradients(list(seeded), list(seeded.values()), [g, *inputs.values()])
    return [None, None, of_g, *map(dict(zip(inputs, seconds, strict=True)).get, given)]


SEVERAL_RULES.update(attention=_attention, attention_gradient=_attention_gradient)
