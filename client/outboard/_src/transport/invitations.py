"""Invitations: a user's credentials as one word, which survives being mailed and pasted."""

import base64
import re
import zlib
from collections.abc import Iterable

from outboard._src.transport.credentials import Credentials
from outboard_protocol.errors import InvalidArgumentError

PREFIX = "ob1_"

_NOT_BASE64 = re.compile(r"[^A-Za-z0-9_-]")


def encode(credentials: Credentials) -> str:
    """A shell leaves the word alone, and its checksum shows if a paste has cut it short."""
    packed = zlib.compress(credentials.as_json())
    return PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")


def decode(lines: Iterable[str]) -> Credentials:
    """Takes lines until the word is whole. It may be wrapped, quoted and among other text."""
    text = ""
    for line in lines:
        text += _NOT_BASE64.sub("", line)
        word = text.partition(PREFIX)[2]
        try:
            packed = base64.urlsafe_b64decode(word + "A" * (-len(word) % 4))
            return Credentials.from_json(zlib.decompress(packed))  # which ignores what follows
        except (ValueError, TypeError, zlib.error):
            continue
    if PREFIX not in text:
        raise InvalidArgumentError(f"that is not an invitation, which starts with {PREFIX}")
    raise InvalidArgumentError(
        "that is not a whole invitation: a part is missing or changed. If it is wrapped over "
        "several lines, run `outboard login` alone and paste them all there"
    )
