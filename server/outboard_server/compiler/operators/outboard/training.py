"""What a loaded model needs in order to train, and ONNX has no operator for."""

from outboard_protocol.errors import ShapeError
from outboard_server.compiler import primitives as p
from outboard_server.compiler.maths import indexing, norms, scattering
from outboard_server.compiler.operators.arguments import require_rank
from outboard_server.compiler.operators.registry import operator
from outboard_server.compiler.primitives import Value
from outboard_server.compiler.scope import Scope


@operator("outboard", "RunningStatistics")
def running_statistics(
    x: Value,
    mean: Value,
    variance: Value,
    *,
    momentum: float = 0.9,
    training_mode: bool = False,
    unbiased: bool = False,
    scope: Scope,
) -> tuple[Value, Value]:
    """A batch norm's running mean and variance after it has seen `x`, which moves them in training.

    With `unbiased`, the batch's variance is divided by n - 1, as in PyTorch, and not by n.
    If the channels of `x` are those of several samples in a row, their moments are averaged.
    """
    if not scope.is_training(training_mode):
        return mean, variance
    count = x.size // max(1, norms.channel_count(x))
    if count < 1 + unbiased:
        raise ShapeError(f"training needs {1 + unbiased} value(s) for each channel, and got {x}")
    batch_mean, batch_variance = norms.batch_moments(x)
    if 0 < mean.size < batch_mean.size:
        by_sample = batch_mean.size // mean.size, *mean.shape
        batch_mean = batch_mean.reshape(*by_sample).mean(0)
        batch_variance = batch_variance.reshape(*by_sample).mean(0)
    if unbiased:
        batch_variance = batch_variance * (count / (count - 1))
    return (
        p.stop_gradient(norms.running_average(mean, batch_mean, momentum)),
        p.stop_gradient(norms.running_average(variance, batch_variance, momentum)),
    )


@operator("outboard", "Embedding")
def embedding(
    table: Value,
    ids: Value,
    *,
    padding_index: int | None = None,
    scale_by_frequency: bool = False,
    scope: Scope,
) -> Value:
    """Rows of a table. The row at `padding_index` gets no gradient.

    With `scale_by_frequency`, a row's gradient is divided by how often `ids` names it.
    """
    require_rank(table, 2)
    rows = indexing.take(table, ids, 0)
    if not scope.differentiates:
        return rows
    fixed = p.stop_gradient(rows)
    if scale_by_frequency:
        named = p.checked_indices(ids, table.shape[0]).reshape(ids.size)
        counts = scattering.occurrences(named, table.shape[0])
        frequency = p.gather(counts, named, 0).reshape(*ids.shape, 1)
        rows = fixed + (rows - fixed) / frequency.astype(rows.dtype)
    if padding_index is None:
        return rows
    return p.where(p.expand_dims(p.equal(ids, padding_index), -1), fixed, rows)
