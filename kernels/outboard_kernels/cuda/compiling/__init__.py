"""Planning and kernel compilation, in worker processes.

Either can take very long or never end, and planning is Python that would hold the server's GIL. A
separate process can be limited and killed, which affects nobody but its caller.
"""
