"""Operations on tensors. Each only names an operator: shapes and dtypes are the server's affair."""

from outboard.ops import creation, elementwise, gradients, layers, reductions, shapes
from outboard.ops.arguments import Axes as Axes
from outboard.ops.creation import *  # noqa: F403
from outboard.ops.elementwise import *  # noqa: F403
from outboard.ops.gradients import *  # noqa: F403
from outboard.ops.layers import *  # noqa: F403
from outboard.ops.reductions import *  # noqa: F403
from outboard.ops.shapes import *  # noqa: F403

__all__ = [
    name
    for module in (creation, elementwise, gradients, layers, reductions, shapes)
    for name in module.__all__
]
