"""Reverse-mode differentiation: `backward` walks the graph, and applies the table in `rules`."""
