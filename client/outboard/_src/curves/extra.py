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
            f"this needs {package}, from Outboard's extra 'curves' ({error}); run "
            "`pip install '.[curves]'` in Outboard's folder"
        ) from None
