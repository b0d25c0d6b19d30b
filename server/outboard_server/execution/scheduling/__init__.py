"""Who goes next: threads, the order of a workspace's calls, and time slices on a device."""
