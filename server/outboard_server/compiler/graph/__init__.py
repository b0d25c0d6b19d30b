"""Graphs as the server holds them, decoded from the wire and checked."""
