"""Workspaces on disk. docs/reference/stored-format.md describes the format."""
