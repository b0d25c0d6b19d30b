"""Limiting the norms of slices."""

__all__: list[str] = []
