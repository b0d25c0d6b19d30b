"""The doctor's checks of the way to a server: the login, the round trip and the transfer rate."""

import secrets
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np

from outboard.client import Client, connect
from outboard.errors import AuthenticationError, Error, InvalidArgumentError, UnavailableError
from outboard.findings import Finding, rate

_ROUND_TRIPS = 15
_SLOW_ROUND_TRIP_SECONDS = 0.02
_SLOW_BYTES_PER_SECOND = 50e6
# A transfer grows until it takes long enough to time, so that a slow link is not kept busy.
_TRANSFER_BYTES = (1 << 18, 1 << 21, 1 << 24, 1 << 26)
_LONG_ENOUGH_SECONDS = 0.2
_TIMEOUT_SECONDS = 60

_ADVICE = {
    AuthenticationError: (
        "Ask the box's admin for a new invitation (`outboard user rotate NAME --invite "
        "HOST:PORT`), and paste it into `outboard login`."
    ),
    InvalidArgumentError: "Ask the box's admin for an invitation, for `outboard login`.",
    UnavailableError: (
        "Run `outboard health` on the box. If it is serving, see that it listens beyond loopback "
        "(`--listen 0.0.0.0:7460`), and that the firewall or the VPN lets this machine reach it."
    ),
}


def check_link(address: str | None) -> Iterator[Finding]:
    subject = "login"
    try:
        with connect(address, timeout=_TIMEOUT_SECONDS, reconnect=0) as client:
            where = f"{client.address}, which computes on {client.device}"
            yield Finding("ok", subject, f"{client.user} at {where} ({client.device_description})")
            subject = "round trip"
            yield _round_trip(client)
            subject = "transfer"
            yield _transfer(client)
    except Error as error:
        advice = next((text for kind, text in _ADVICE.items() if isinstance(error, kind)), "")
        yield Finding("problem", subject, str(error), advice)


def _round_trip(client: Client) -> Finding:
    seconds = statistics.median(_seconds(client.workspaces) for _ in range(_ROUND_TRIPS))
    fact = f"{seconds * 1000:.1f} ms"
    if seconds <= _SLOW_ROUND_TRIP_SECONDS:
        return Finding("ok", "round trip", fact)
    advice = "Every call waits this long. `step.map` and jobs run many steps without that wait."
    return Finding("warning", "round trip", fact, advice)


def _transfer(client: Client) -> Finding:
    ws = client.workspace(f"doctor-{secrets.token_hex(4)}")
    try:
        for nbytes in _TRANSFER_BYTES:
            up = _seconds(ws.feed, "x", np.zeros(nbytes, np.uint8))
            down = _seconds(ws.fetch, "x")
            if max(up, down) > _LONG_ENOUGH_SECONDS:
                break
    finally:
        client.delete_workspace(ws.name)
    fact = f"{rate(nbytes, up)} to the server, and {rate(nbytes, down)} back"
    if nbytes / up >= _SLOW_BYTES_PER_SECOND:
        return Finding("ok", "transfer", fact)
    advice = "Feed a data set once and take batches of it on the server, or send images as uint8."
    return Finding("warning", "transfer", fact, advice)


def _seconds(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start
