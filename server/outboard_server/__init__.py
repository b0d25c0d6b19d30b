"""The Outboard server. docs/architecture.md follows a request through its folders."""
