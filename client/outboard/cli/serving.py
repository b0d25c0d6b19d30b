"""The command that serves, and the options that it shares with those for users."""

import logging
import os
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import click

from outboard._src.transport.child_server import require_server_extra
from outboard.cli.common import UserPath
from outboard_protocol import disk, wire

logger = logging.getLogger("outboard")

_PEM_FILE = UserPath(exists=True, dir_okay=False)


def size(text: str) -> int:
    """The bytes in "8GB", "512MiB" or "1000"."""
    found = re.fullmatch(r"(\d+\.?\d*) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if found:
        number, prefix, binary = found.groups()
        unit = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
        if 0 < (nbytes := int(Decimal(number) * unit)) < 2**62:
            return nbytes
    raise ValueError(f"{text!r} is not a size above zero, such as 8GB or 512MiB")


def setting(name: str, **options: Any) -> Callable[[Any], Any]:
    """An option that an environment variable can give too, as containers prefer."""
    variable = f"OUTBOARD_{name.removeprefix('--').replace('-', '_').upper()}"
    return click.option(name, envvar=variable, show_envvar=True, **options)


data_option = setting(
    "--data",
    type=UserPath(file_okay=False),
    default=lambda: Path(
        os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "outboard"
    ),
    show_default="~/.local/share/outboard",
    help="The server's folder, for users, workspaces and its certificate.",
)
cert_option = setting(
    "--cert", type=_PEM_FILE, help="The server's certificate, if not one that it makes itself."
)
key_option = setting("--key", type=_PEM_FILE, help="The private key of --cert.")
device_option = setting(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    show_default=True,
    help="With auto, the GPUs, or the CPU if the machine has none.",
)
tls_option = setting("--tls", is_flag=True, help="Use TLS on loopback too.")
insecure_option = setting(
    "--insecure", is_flag=True, help="Use plain text beyond loopback, where others can read it."
)


def uses_tls(address: str, tls: bool, cert: Path | None, insecure: bool) -> bool:
    host, _ = wire.split_address(address)
    if insecure and (tls or cert):
        raise click.UsageError("--insecure cannot go with --tls or --cert")
    return bool(tls or cert) or not (insecure or wire.is_loopback(host))


@click.command()
@setting(
    "--listen",
    default=f"127.0.0.1:{wire.DEFAULT_PORT}",
    show_default=True,
    metavar="HOST:PORT",
    help="With 0.0.0.0, the whole network, over TLS. Port 0 picks a free one.",
)
@data_option
@device_option
@setting("--memory", type=size, help="The most to use of each device's memory, such as 8GB.")
@setting("--quota", type=size, help="Memory for each user. By default half of the host's.")
@setting("--disk-quota", type=size, help="Disk for each user. By default half of the disk.")
@setting("--metrics", metavar="ADDRESS", help="Serve Prometheus metrics there.")
@cert_option
@key_option
@tls_option
@insecure_option
@setting("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True)
def serve(
    *,
    listen: str,
    data: Path,
    device: Literal["auto", "cpu", "cuda"],
    memory: int | None,
    quota: int | None,
    disk_quota: int | None,
    metrics: str | None,
    cert: Path | None,
    key: Path | None,
    tls: bool,
    insecure: bool,
    log_format: Literal["text", "json"],
) -> None:
    """Run a server until it is interrupted."""
    require_server_extra()
    if bool(cert) != bool(key):
        raise click.UsageError("--cert and --key go together")
    tls = uses_tls(listen, tls, cert, insecure)
    disk.make_folder(data)

    from outboard_server.commands import logs
    from outboard_server.execution.opening import open_devices
    from outboard_server.service import server
    from outboard_server.service.admission import Authenticator
    from outboard_server.state.access import certificates
    from outboard_server.state.access.users import Users
    from outboard_server.state.runtime import Runtime, Settings

    logs.configure(log_format)
    identity = None
    if cert and key:
        identity = certificates.given_identity(cert, key)
    elif tls:
        identity = certificates.own_identity(data)
    elif insecure:
        logger.warning("serving plain text: whoever is on the network can read tokens and data")
    devices, explanation = open_devices(device, memory, data)
    logger.info("%s", explanation)
    logger.info("keeping data in %s", data)
    users = Users(data)
    runtime = Runtime(devices, Settings(data, quota, disk_quota, metrics))
    server.serve(
        listen,
        runtime,
        Authenticator(runtime, users),
        lambda bound: click.echo(f"listening on {bound}"),
        identity,
    )
