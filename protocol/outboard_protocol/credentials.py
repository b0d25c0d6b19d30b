"""A server's address, the certificate that identifies it, and a user's token.

The server writes these into an invitation, and the client stores them as a login.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from outboard_protocol import pem, wire
from outboard_protocol.errors import InvalidArgumentError

_JSON_TYPES = {
    "host": (str, "a string"),
    "port": (int, "a whole number"),
    "token": (str, "a string"),
    "trusted": (str, 'a string: certificates in PEM, or ""'),
    "insecure": (bool, "true or false, without quotes"),
}


@dataclass(frozen=True)
class Credentials:
    host: str
    port: int
    token: str = field(repr=False)
    trusted: str = field(default="", repr=False)  # PEM certificates; "" for public authorities
    insecure: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.token, str) and self.token.isascii() and self.token.isprintable()):
            raise InvalidArgumentError("a token consists of printable ASCII characters")
        if self.trusted and not pem.CERTIFICATE.search(self.trusted):
            raise InvalidArgumentError("the certificate to trust is not in PEM")
        if self.trusted and self.insecure:
            raise InvalidArgumentError("an insecure connection has no certificate to trust")

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        """Parse credentials and check each value's type, since a user may have edited the text."""
        values = {**json.loads(text)}
        if isinstance(port := values.get("port"), str) and port.strip().isdecimal():
            values["port"] = int(port)
        for name, (kind, expected) in _JSON_TYPES.items():
            if name in values and type(values[name]) is not kind:
                raise InvalidArgumentError(f'"{name}" must be {expected}')
        if values.get("port", 1) not in range(1, 65536):
            raise InvalidArgumentError('"port" must be from 1 to 65535')
        return cls(**values)

    def as_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def uses_tls(self) -> bool:
        return bool(self.trusted) or not (self.insecure or wire.is_loopback(self.host))

    @property
    def is_pinned(self) -> bool:
        """Whether the trusted certificate is one that a server has made for itself."""
        first = pem.CERTIFICATE.search(self.trusted)
        return bool(first and pem.PINNED_NAME.encode() in pem.decode(first[1]))

    def is_for(self, host: str, port: int) -> bool:
        return (self.host.lower(), self.port) == (host.lower(), port)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()
