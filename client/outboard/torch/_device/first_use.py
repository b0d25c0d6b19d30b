"""What waits for the device's first tensor, so that a program that has none is spared it."""

from outboard.torch._device import contents
from outboard.torch._lazy import idling, record

has_happened = False


def note() -> None:
    global has_happened
    with record.lock:
        if not has_happened:
            has_happened = True
            contents.install()
            idling.watch()
