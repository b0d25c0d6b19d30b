"""The gradient of attention is a primitive too. Higher orders come from the composition."""

from collections.abc import Sequence

from outboard_kernels.attention import Scoring, named
from outboard_server.compiler import primitives as p
from outboard_server.compiler.gradients.backward import gradients
from outboard_server.compiler.gradients.rules import SEVERAL_RULES, Partials
from outboard_server.compiler.maths import activations, reductions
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
    g, log_sum_seed = seeds
    x = named(given, operands)._replace(log_sum_seed=log_sum_seed)
    of_bias = bool(named(given, is_wanted).bias)
    found = p.attention_gradient(ys, p.zeros_like(ys[0]) if g is None else g, x, scoring, of_bias)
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
    composition = Attention(x, scoring, x.q.dtype)
    scores = composition.masked_scores()
    targets = {composition.weighted(activations.softmax(scores, -1)): g}
    if x.log_sum_seed is not None:
        targets[reductions.logsumexp(scores, -1, keepdims=True)] = x.log_sum_seed
    inputs = [x.given[name] for name in _DIFFERENTIABLE if name in given]
    # Asking for the scores' gradient too keeps the composition from being taken for attention.
    firsts = gradients(list(targets), list(targets.values()), [*inputs, scores])
    seeded = {y: seed for y, seed in zip(firsts, seeds, strict=False) if seed is not None}
    sources = [*inputs, *targets.values()]
    seconds = gradients(list(seeded), list(seeded.values()), sources)
    return [None, None, *map(dict(zip(sources, seconds, strict=True)).get, [g, *copies])]


SEVERAL_RULES.update(attention=_attention, attention_gradient=_attention_gradient)
