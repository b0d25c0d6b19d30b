"""Whom a client talks to, how it knows them, and how it says who it is."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Self

import grpc

from outboard._src.transport import resolver
from outboard_protocol import pem, wire
from outboard_protocol.errors import (
    AuthenticationError,
    Error,
    InvalidArgumentError,
    UnavailableError,
)

_NAME_OVERRIDE = "grpc.ssl_target_name_override"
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
    trusted: str = field(default="", repr=False)  # certificates in PEM; else public authorities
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
        """The text may have been edited by hand, and JSON takes a value of any type."""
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
        """Whether it trusts a certificate that one server has made for itself."""
        first = pem.CERTIFICATE.search(self.trusted)
        return bool(first and pem.PINNED_NAME.encode() in pem.decode(first[1]))

    def is_for(self, host: str, port: int) -> bool:
        return (self.host.lower(), self.port) == (host.lower(), port)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def open_channel(self, options: Sequence[tuple[str, int | str]]) -> grpc.Channel:
        options = [*options]
        if self.is_pinned:
            options.append((_NAME_OVERRIDE, pem.PINNED_NAME))
        if resolver.is_left_to_grpc(self.host):
            target = f"dns:///{self.address}"
            options.append(("grpc.enable_http_proxy", int(not wire.is_loopback(self.host))))
        else:
            target = resolver.target_of(self.host, self.port)
            name = dict(options).get(_NAME_OVERRIDE, self.address)  # for TLS to check
            options += [("grpc.enable_http_proxy", 0), ("grpc.default_authority", name)]
        if not self.uses_tls:
            return grpc.insecure_channel(target, options)
        trusted = grpc.ssl_channel_credentials(self.trusted.encode() or None)
        return grpc.secure_channel(target, trusted, options)

    def explain(self, failure: str) -> Error:
        """Why a first connection failed. gRPC tells only in words, which the result keeps."""
        if re.search("CERTIFICATE_VERIFY_FAILED|Hostname Verification|Peer name", failure):
            return AuthenticationError(
                f"the certificate of {self.address} is not one that this client trusts for it, so "
                f"the token was not sent. Ask its operator for a new invitation ({failure})"
            )
        if "WRONG_VERSION_NUMBER" in failure:
            return UnavailableError(
                f"{self.address} answers in plain text, and this client expects TLS; if the server "
                f"is meant to run with --insecure, set OUTBOARD_INSECURE=1 ({failure})"
            )
        if not self.uses_tls and re.search("Socket closed|reset by peer|Broken pipe", failure):
            return UnavailableError(
                f"{self.address} hung up on plain text, and may expect TLS: ask for an invitation "
                f"that is made with --tls, or set OUTBOARD_TRUST to its certificate ({failure})"
            )
        return UnavailableError(failure)
