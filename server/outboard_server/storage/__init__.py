"""Workspaces on disk. docs/durability.md describes the format."""
