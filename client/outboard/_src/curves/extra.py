"""The optional packages that draw and export curves."""

import contextlib
from collections.abc import Iterator

from outboard_protocol.errors import UnsupportedError


@contextlib.contextmanager
def importing(package: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"this needs {package} ({error}); install it with: pip install 'outboard[curves]'"
        ) from None
