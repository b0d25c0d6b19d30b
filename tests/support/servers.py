"""Real servers, in processes of their own on loopback."""

import contextlib
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import outboard as ob

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent


class Server(NamedTuple):
    address: str
    token: str
    process: subprocess.Popen

    @property
    def environment(self):
        return os.environ | {"OUTBOARD_ADDRESS": self.address, "OUTBOARD_TOKEN": self.token}


def need(available, what):
    """Skip a test for want of a tool, except in CI, which has them all."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_module(name):
    need(importlib.util.find_spec(name), name)
    return importlib.import_module(name)


@functools.cache
def available_devices():
    if importlib.util.find_spec("cupy") is None:
        return ["cpu"]
    with ob.embedded() as client:
        return ["cpu"] if client.device == "cpu" else ["cpu", "cuda"]


@contextlib.contextmanager
def running(device="cpu"):
    command = ["-m", "outboard_server.embedded", device]
    environment = dict(os.environ)
    if device == "emulated":
        need(shutil.which("g++"), "g++")
        command = ["-m", "support.host_gpu"]
        inherited = filter(None, [environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join([str(TESTS), *inherited])
    with subprocess.Popen(
        [sys.executable, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
    ) as process:
        report = json.loads(process.stdout.readline())
        assert "address" in report, report
        yield Server(report["address"], report["token"], process)


def run_python(code, *arguments, **options):
    """Run a script to its end, and give what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments],
        capture_output=True,
        text=True,
        timeout=240,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
