"""Connectionist temporal classification: the loss of labels whose timing is unknown."""

import math

from outboard_kernels.dtypes import INT64, INTEGERS
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import indexing, reductions
from outboard_server.compiler.operators.arguments import require_rank, require_shape
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value


@operator("outboard", "CTCLoss")
def ctc_loss(
    log_probabilities: Value,
    labels: Value,
    input_lengths: Value,
    label_lengths: Value,
    *,
    blank: int = 0,
) -> Value:
    """Each example's loss, of (time, batch, classes) for padded labels of (batch, longest)."""
    require_rank(log_probabilities, 3)
    require_rank(labels, 2)
    (time, batch, classes), longest = log_probabilities.shape, labels.shape[1]
    require_shape(labels, (batch, longest), "the labels")
    p.require_dtype(labels, INTEGERS, "integers for the labels")
    input_lengths = _lengths(input_lengths, batch, time, "input length")
    label_lengths = _lengths(label_lengths, batch, longest, "label length")

    # A path goes through states, which are the labels with blanks before, between and after them.
    labels = p.where(p.iota(longest) < label_lengths, labels.astype(INT64), blank)
    pairs = p.pad(p.expand_dims(labels, 2), [(1, 0)], blank).reshape(batch, 2 * longest)
    states = p.checked_indices(p.pad(pairs, [(0, 1)], blank), classes, wrap=False, noun="label")
    may_skip = p.not_equal(states, _shifted(states, 2, blank))
    at_each_time = p.broadcast_to(states, (time, *states.shape))
    emissions = indexing.take_along_axis(p.widened(log_probabilities), at_each_time, 2)
    is_active = p.iota(time).reshape(time, 1, 1) < input_lengths
    emissions = p.where(is_active, emissions, 0)  # NaN in the padding would reach the gradient.
    number = p.iota(2 * longest + 1)
    start = p.where(p.equal(number, 0), p.full(states.shape, 0, emissions.dtype), -math.inf)

    loop = p.Loop()
    with loop.trip():
        reached = loop.carry(start)  # the log probability of all paths to each state
        skipping = p.where(may_skip, _shifted(reached, 2, -math.inf), -math.inf)
        ways = p.stack([reached, _shifted(reached, 1, -math.inf), skipping])
        updated = reductions.logsumexp(ways, 0) + loop.row_of(emissions)
        updated = p.where(loop.row_of(is_active), updated, reached)
    loop.updates[reached] = updated
    (last,) = loop.scan(time, [reached], [])

    is_final = (number <= 2 * label_lengths) & (number >= 2 * label_lengths - 1)
    loss = -reductions.logsumexp(p.where(is_final, last, -math.inf), 1)
    return loss.astype(p.floating(log_probabilities).dtype)


def _lengths(lengths: Value, batch: int, longest: int, noun: str) -> Value:
    """Return checked lengths as a column."""
    require_shape(lengths, (batch,), f"the {noun}s")
    return p.checked_indices(lengths, longest + 1, wrap=False, noun=noun).reshape(batch, 1)


def _shifted(rows: Value, distance: int, fill: float) -> Value:
    return p.slice_along(p.pad(rows, [(distance, 0)], fill), 1, 0, rows.shape[1])
