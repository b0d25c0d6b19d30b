"""Who may use a server, and how they know that it is the right one."""
