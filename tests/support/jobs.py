"""What the tests of jobs and of monitoring share."""

import time

import numpy as np

FOREVER = {"steps": 10**12, "every": 10**12}


def counter(ws, **options):
    """A function that adds to the blob "n", and gives its new value."""
    ws.feed("n", np.int64(0))

    @ws.function(**options)
    def count():
        ws["n"] = ws["n"] + 1
        return ws["n"]

    return count


def eventually(look, seconds=60):
    deadline = time.monotonic() + seconds
    while not (seen := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return seen
