"""`outboard serve`."""

import logging
from pathlib import Path
from typing import Literal

import click

from outboard_protocol import disk, server_extra
from outboard_server.commands import logs, options
from outboard_server.commands.options import setting, size

logger = logging.getLogger("outboard")


@click.command()
@options.listen_option("With 0.0.0.0, the whole network, over TLS. Port 0 picks a free one.")
@options.data_option
@options.device_option
@setting("--memory", type=size, help="The most to use of each device's memory, such as 8GB.")
@setting("--quota", type=size, help="Memory for each user. By default half of the host's.")
@setting("--disk-quota", type=size, help="Disk for each user. By default half of the disk.")
@setting(
    "--max-batch",
    type=click.IntRange(1, 1024),
    default=64,
    show_default=True,
    help="The most calls to serve in one run. With 1, nothing is batched.",
)
@setting("--metrics", metavar="ADDRESS", help="Serve Prometheus metrics there.")
@options.cert_option
@options.key_option
@options.tls_option
@options.insecure_option
@setting("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True)
def serve(
    *,
    listen: str,
    data: Path,
    device: Literal["auto", "cpu", "cuda"],
    memory: int | None,
    quota: int | None,
    disk_quota: int | None,
    max_batch: int,
    metrics: str | None,
    cert: Path | None,
    key: Path | None,
    tls: bool,
    insecure: bool,
    log_format: logs.Format,
) -> None:
    """Run a server until it is interrupted."""
    server_extra.require()
    options.require_key_pair(cert, key)
    tls = options.uses_tls(listen, tls, cert, insecure)
    disk.make_folder(data)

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
    runtime = Runtime(devices, Settings(data, quota, disk_quota, metrics, max_batch))
    server.serve(
        listen,
        runtime,
        Authenticator(runtime, users),
        lambda bound: click.echo(f"listening on {bound}"),
        identity,
    )
