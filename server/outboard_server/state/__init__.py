"""What workspaces hold, and the one way in which that changes."""
