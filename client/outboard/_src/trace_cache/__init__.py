"""Keeps a function's traces, and decides when the function must be traced again."""
