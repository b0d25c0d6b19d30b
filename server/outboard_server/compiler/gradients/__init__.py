"""Reverse-mode differentiation: `backward` walks the graph, and applies the table in `rules`."""

from outboard_server.compiler.gradients import attention, loops  # noqa: F401  They add to the table.
