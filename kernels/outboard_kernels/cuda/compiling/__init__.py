"""Planning and kernel compilation, in worker processes.

Either can take very long, or for ever, and planning is Python that would hold the server's GIL.
A process of its own can be limited and killed, and then costs nobody but its caller.
"""
