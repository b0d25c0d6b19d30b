import numpy as np

import outboard as ob
from outboard._src.tensor import executor_for
from outboard._src.tracing.trace import current_trace
from support.table import F32, Refusal, Sample, T, node, operator

STORED = np.float32([1, -2, 3])


def times_stored(x):
    """The workspace stands in for another, which it names by its path."""
    remote = (current_trace() or executor_for([x])).remote
    remote.feed("stored", STORED.copy())
    return x * node("outboard.ReadForeign", workspace=remote.path, blob="stored")()


operator(
    "outboard.ReadForeign",
    Sample(times_stored, lambda x: x * STORED, T(2, 3), dtypes=[F32]),
    Refusal(
        ob.WorkspaceNotFoundError,
        "'no/where', which does not exist or is not shared",
        node("outboard.ReadForeign", workspace="no/where", blob="x"),
    ),
)
