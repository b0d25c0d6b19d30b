"""Reverse-mode differentiation: `backward` walks the graph, and applies the table in `rules`."""

from outboard_server.compiler.gradients import attention  # noqa: F401  It adds to the table.
