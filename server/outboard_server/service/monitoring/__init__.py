"""What the server is doing, for `outboard top` and for Prometheus."""
