"""Mathematics that operators of several domains share, composed of primitives.

Operators import a module and call through it, as in `activations.softmax(x, -1)`.
"""

from outboard_server.compiler.maths.activations import *  # noqa: F403
from outboard_server.compiler.maths.distributions import *  # noqa: F403
from outboard_server.compiler.maths.indexing import *  # noqa: F403
from outboard_server.compiler.maths.normalization import *  # noqa: F403
from outboard_server.compiler.maths.pooling import *  # noqa: F403
from outboard_server.compiler.maths.statistics import *  # noqa: F403
