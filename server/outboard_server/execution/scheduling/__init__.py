"""Who goes next: threads, the order of a workspace's calls, and turns on a device."""
