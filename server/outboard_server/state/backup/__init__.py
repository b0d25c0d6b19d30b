"""Copies a data folder to a tar archive and back, and verifies it on both ways."""
