"""Everything that one server process has."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

from outboard_server.execution.device import Devices
from outboard_server.quotas.accounts import Accounts
from outboard_server.scheduling.activity import Activities
from outboard_server.scheduling.workers import Workers
from outboard_server.state.catalogue import Workspaces

UNLIMITED = 2**62


@dataclass(frozen=True)
class Settings:
    data: Path | None = None  # without it, nothing outlasts the process
    memory_quota: int | None = None  # for each user; by default half of the host's memory
    disk_quota: int | None = None  # by default half of the data folder's disk
    metrics: str | None = None  # the address to serve Prometheus on


class Box:
    def __init__(self, devices: Devices, settings: Settings) -> None:
        """The data folder, if there is one, must exist."""
        disk = shutil.disk_usage(settings.data).total // 2 if settings.data else UNLIMITED
        memory = psutil.virtual_memory().total // 2
        self.settings = settings
        self.devices = devices
        self.accounts = Accounts(settings.memory_quota or memory, settings.disk_quota or disk)
        self.activities = Activities()
        self.workers = Workers()
        self.workspaces = Workspaces(devices, self.accounts, self.workers, settings.data)
