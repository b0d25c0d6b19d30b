"""The primitives: the few operations that have gradient rules and kernels.

Each function here checks its operands, works out the result's dtype and shape, and emits a `Value`.
Import the package as `p`: it has the public names of all its modules. The gradient rules are in
`gradients`, and the kernels in `outboard_kernels`.
"""

from outboard_server.compiler.primitives.attention import *  # noqa: F403
from outboard_server.compiler.primitives.bodies import *  # noqa: F403
from outboard_server.compiler.primitives.elementwise import *  # noqa: F403
from outboard_server.compiler.primitives.folding import *  # noqa: F403
from outboard_server.compiler.primitives.gathering import *  # noqa: F403
from outboard_server.compiler.primitives.linear import *  # noqa: F403
from outboard_server.compiler.primitives.loops import *  # noqa: F403
from outboard_server.compiler.primitives.packed import *  # noqa: F403
from outboard_server.compiler.primitives.promotion import *  # noqa: F403
from outboard_server.compiler.primitives.random import *  # noqa: F403
from outboard_server.compiler.primitives.reductions import *  # noqa: F403
from outboard_server.compiler.primitives.sequences import *  # noqa: F403
from outboard_server.compiler.primitives.shapes import *  # noqa: F403
from outboard_server.compiler.primitives.value import *  # noqa: F403
