"""The primitives' shape and dtype rules: one function each, which checks operands and emits it.

Their gradient rules are in `gradients`, and their kernels in `outboard_kernels`.
"""

from outboard_server.compiler.primitives.elementwise import *  # noqa: F403
from outboard_server.compiler.primitives.gathering import *  # noqa: F403
from outboard_server.compiler.primitives.linear import *  # noqa: F403
from outboard_server.compiler.primitives.promotion import *  # noqa: F403
from outboard_server.compiler.primitives.random import *  # noqa: F403
from outboard_server.compiler.primitives.reductions import *  # noqa: F403
from outboard_server.compiler.primitives.shapes import *  # noqa: F403
from outboard_server.compiler.primitives.value import *  # noqa: F403

# These make a distinct value with its operand's contents. No kernel ever sees them.
ALIASES = frozenset({"copy", "stop_gradient", "absent_gradient"})
