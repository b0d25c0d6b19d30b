"""The command that a supervisor checks a server with."""

from pathlib import Path

import click
import grpc

from outboard._src.transport.child_server import require_server_extra
from outboard._src.transport.credentials import Credentials
from outboard.cli import serving
from outboard_protocol import pem, wire
from outboard_protocol.errors import InvalidArgumentError, UnavailableError

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


@click.command()
@serving.setting(
    "--listen",
    default=f"127.0.0.1:{wire.DEFAULT_PORT}",
    show_default=True,
    metavar="HOST:PORT",
    help="Where the server listens.",
)
@serving.data_option
@serving.cert_option
@serving.tls_option
@serving.insecure_option
@click.option(
    "--timeout", type=click.FloatRange(0, 3600), default=5, show_default=True, metavar="SECONDS"
)
def health(
    listen: str, data: Path, cert: Path | None, tls: bool, insecure: bool, timeout: float
) -> None:
    """Exit with 0 if the server on this machine is serving, and with 1 if not.

    Give it the options, or the environment, of `outboard serve`. It needs no token.
    """
    require_server_extra()
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    trusted, options = "", []
    if serving.uses_tls(listen, tls, cert, insecure):
        certificate = cert or data / "tls" / "certificate.pem"
        trusted = pem.read_certificates(certificate)
        options.append(("grpc.ssl_target_name_override", _host_in(certificate)))
    host, port = wire.split_address(listen)
    server = Credentials(_LOOPBACK_OF.get(host, host), port, "", trusted, insecure)
    try:
        with server.open_channel(options) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            answer = check(health_pb2.HealthCheckRequest(), timeout)
    except grpc.RpcError as error:
        raise UnavailableError(f"{server.address} does not answer: {error.details()}") from None
    if answer.status != answer.SERVING:
        raise UnavailableError(f"{server.address} is shutting down")
    click.echo(f"{server.address} is serving")


def _host_in(certificate: Path) -> str:
    """A name that the certificate is good for, since it will hardly name loopback."""
    from cryptography import x509

    try:
        first = x509.load_pem_x509_certificate(pem.read_certificates(certificate).encode())
        names = first.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        hosts = names.get_values_for_type(x509.DNSName)
        host, *_ = hosts or [str(ip) for ip in names.get_values_for_type(x509.IPAddress)]
    except (ValueError, x509.ExtensionNotFound):
        raise InvalidArgumentError(f"{certificate} is not a host's certificate in PEM") from None
    return host.replace("*", "any")


COMMANDS: list[click.Command] = [health]
