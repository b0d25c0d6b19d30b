"""Operations on tensors. Each only names an operator: shapes and dtypes are the server's affair."""

from outboard.ops.arguments import Axes as Axes
from outboard.ops.control import *  # noqa: F403
from outboard.ops.creation import *  # noqa: F403
from outboard.ops.elementwise import *  # noqa: F403
from outboard.ops.gradients import *  # noqa: F403
from outboard.ops.layers import *  # noqa: F403
from outboard.ops.linear import *  # noqa: F403
from outboard.ops.reductions import *  # noqa: F403
from outboard.ops.shapes import *  # noqa: F403
from outboard.ops.sorting import *  # noqa: F403
