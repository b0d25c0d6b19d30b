"""The client's implementation. Programs import the modules above it, never these."""
