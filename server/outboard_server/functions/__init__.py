"""Mathematics that operators of several domains share, composed of primitives."""

from outboard_server.functions.activations import *  # noqa: F403
from outboard_server.functions.distributions import *  # noqa: F403
from outboard_server.functions.indexing import *  # noqa: F403
from outboard_server.functions.normalization import *  # noqa: F403
from outboard_server.functions.pooling import *  # noqa: F403
from outboard_server.functions.statistics import *  # noqa: F403
