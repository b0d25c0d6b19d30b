"""Runs modules on devices, fairly and within quotas. It knows nothing of workspaces."""
