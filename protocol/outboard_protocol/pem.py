"""Reads certificates that editors, mail programs or shells may have altered, for gRPC to use."""

import base64
import re
import ssl

from outboard_protocol import disk
from outboard_protocol.errors import InvalidArgumentError

# This is the host in the certificate that a server makes for itself. That one certificate
# identifies the server, so a client may reach it by any name, address or tunnel.
PINNED_NAME = "outboard.invalid"

CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----(.+?)-----END CERTIFICATE", re.DOTALL)


def read_certificates(file: disk.PathLike, role: str = "the certificate") -> str:
    """Return all certificates of a PEM file, and nothing else in it, such as a private key."""
    label = f"{role} {file}"
    with disk.reported("read", label):
        bodies = CERTIFICATE.findall(disk.read_text(path := disk.as_path(file)))
    if not bodies:
        cause = disk.lookalike(path) or (
            "it has no block from BEGIN CERTIFICATE to END CERTIFICATE. Convert a binary (DER) "
            "certificate with `openssl x509 -inform der -in FILE`"
        )
        raise InvalidArgumentError(f"{label} is not in PEM: {cause}")
    try:
        text = "".join(ssl.DER_cert_to_PEM_cert(decode(body)) for body in bodies)
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ValueError, ssl.SSLError):
        raise InvalidArgumentError(f"{label} is damaged: a part is missing or changed") from None
    return text


def decode(body: str) -> bytes:
    """Decode base64, skipping other characters such as indentation and a quoted mail's `>`."""
    return base64.b64decode(body.encode() + b"==")
