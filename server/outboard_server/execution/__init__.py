"""Runs functions on devices. It knows nothing of workspaces."""
