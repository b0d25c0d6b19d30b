"""Reverse-mode differentiation: `backward` walks the graph, and applies the table in `rules`."""

# These modules add to the table.
from outboard_server.compiler.gradients import attention, custom, loops  # noqa: F401
