"""Invitations: a user's credentials as one word, which survives being mailed and pasted."""

import base64
import re
import zlib
from collections.abc import Iterable

from outboard_protocol.credentials import Credentials
from outboard_protocol.errors import InvalidArgumentError

PREFIX = "ob1_"

_NOT_BASE64 = re.compile(r"[^A-Za-z0-9_-]")


def encode(credentials: Credentials) -> str:
    """Return the invitation. It needs no quoting, and zlib's checksum reveals a partial paste."""
    packed = zlib.compress(credentials.as_json())
    return PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")


def decode(lines: Iterable[str]) -> Credentials:
    """Read lines until they hold a whole invitation, even if wrapped, quoted or in other text."""
    text = ""
    for line in lines:
        text += _NOT_BASE64.sub("", line)
        word = text.partition(PREFIX)[2]
        try:
            packed = base64.urlsafe_b64decode(word + "A" * (-len(word) % 4))
            return Credentials.from_json(zlib.decompress(packed))  # zlib ignores trailing text.
        except (ValueError, TypeError, zlib.error):
            continue
    if PREFIX not in text:
        raise InvalidArgumentError(f"that is not an invitation, which starts with {PREFIX}")
    raise InvalidArgumentError(
        "that is not a whole invitation: a part is missing or changed. If it is wrapped over "
        "several lines, run `outboard login` alone and paste them all there"
    )
