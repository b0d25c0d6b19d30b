"""`outboard jobs`, which lists, follows, compares and exports jobs."""
