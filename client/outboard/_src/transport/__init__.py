"""Everything that touches gRPC on the client."""
