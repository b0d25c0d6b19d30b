"""Checks for the packages of the `server` extra, which a thin client does not install."""

import importlib.util

from outboard_protocol.errors import UnavailableError

_MODULES = (
    "cachetools", "cryptography", "filelock", "prometheus_client", "grpc_health",
    "grpc_reflection", "msgpack", "onnx", "psutil", "scipy",
)  # fmt: skip


def missing_modules() -> list[str]:
    return [name for name in _MODULES if importlib.util.find_spec(name) is None]


def require() -> None:
    if missing := missing_modules():
        raise UnavailableError(
            f"a server needs {', '.join(missing)}: install Outboard with its 'server' extra, "
            "or with 'cuda12' or 'cuda13' for a GPU"
        )
