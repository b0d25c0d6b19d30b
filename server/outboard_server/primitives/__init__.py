"""The primitives' shape and dtype rules: one function each, which checks operands and emits it.

Their gradient rules are in `outboard_server.gradients`, and their kernels in `outboard_kernels`.
"""

from outboard_server.primitives.elementwise import *  # noqa: F403
from outboard_server.primitives.gathering import *  # noqa: F403
from outboard_server.primitives.linear import *  # noqa: F403
from outboard_server.primitives.promotion import *  # noqa: F403
from outboard_server.primitives.random import *  # noqa: F403
from outboard_server.primitives.reductions import *  # noqa: F403
from outboard_server.primitives.shapes import *  # noqa: F403
from outboard_server.primitives.value import *  # noqa: F403

# These make a distinct value with its operand's contents. No kernel ever sees them.
ALIASES = frozenset({"copy", "stop_gradient", "absent_gradient"})
