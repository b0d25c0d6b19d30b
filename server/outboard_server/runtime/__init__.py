"""Workspaces, devices and the running of graphs. Nothing here knows of gRPC."""
