"""Operations on tensors. Each only names an operator, and the server infers shapes and dtypes."""

from outboard._src.ops.arguments import Axes as Axes
from outboard._src.ops.control import *  # noqa: F403
from outboard._src.ops.creation import *  # noqa: F403
from outboard._src.ops.elementwise import *  # noqa: F403
from outboard._src.ops.gradients import *  # noqa: F403
from outboard._src.ops.layers import *  # noqa: F403
from outboard._src.ops.linear import *  # noqa: F403
from outboard._src.ops.loops import *  # noqa: F403
from outboard._src.ops.offsets import *  # noqa: F403
from outboard._src.ops.reductions import *  # noqa: F403
from outboard._src.ops.renorm import *  # noqa: F403
from outboard._src.ops.shapes import *  # noqa: F403
from outboard._src.ops.sorting import *  # noqa: F403
from outboard._src.ops.vmap import *  # noqa: F403
