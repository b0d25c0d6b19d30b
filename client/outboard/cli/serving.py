"""The commands for the machine that serves."""

import logging
import os
from pathlib import Path
from typing import Literal

import click

from outboard import wire
from outboard.transport.child_server import require_server_extra

logger = logging.getLogger("outboard")


@click.command()
@click.option(
    "--listen",
    default=f"127.0.0.1:{wire.DEFAULT_PORT}",
    show_default=True,
    metavar="HOST:PORT",
    help="A loopback address. Port 0 picks a free one.",
)
@click.option(
    "--data",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for compiled GPU kernels. Workspaces are kept in memory only.",
)
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    show_default=True,
    help="With auto, a GPU if one can be used.",
)
def serve(listen: str, data: Path | None, device: Literal["auto", "cpu", "cuda"]) -> None:
    """Run a server until it is interrupted."""
    require_server_extra()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    if data:
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ["CUPY_CACHE_DIR"] = str(data / "kernels")

    from outboard_server.runtime.box import Box, Settings
    from outboard_server.runtime.device import open_devices
    from outboard_server.service import server
    from outboard_server.service.admission import Gate

    opened, explanation = open_devices(device)
    logger.info("%s", explanation)
    logger.info("workspaces are kept in memory, and end with this process")
    box = Box(opened, Settings(data))
    server.serve(
        listen, box, Gate(box, None), lambda address: click.echo(f"listening on {address}")
    )
