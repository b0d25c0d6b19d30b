"""From a graph and concrete shapes to programs of primitives."""
