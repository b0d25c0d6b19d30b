"""Whom a client talks to, how it knows them, and how it says who it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import grpc

from outboard import wire
from outboard.errors import InvalidArgumentError


@dataclass(frozen=True)
class Credentials:
    host: str
    port: int
    token: str = field(repr=False)

    def __post_init__(self) -> None:
        if not (self.token.isascii() and self.token.isprintable()):
            raise InvalidArgumentError("a token consists of printable ASCII characters")

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def metadata(self) -> tuple[tuple[str, str], ...]:
        is_safe = self.token and wire.is_loopback(self.host)
        return (("authorization", f"Bearer {self.token}"),) if is_safe else ()

    def open_channel(self, options: Sequence[tuple[str, int]]) -> grpc.Channel:
        proxy = ("grpc.enable_http_proxy", int(not wire.is_loopback(self.host)))
        return grpc.insecure_channel(f"dns:///{self.address}", [*options, proxy])
