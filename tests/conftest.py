import argparse
import contextlib
import itertools
import os

import psutil
import pytest

import outboard as ob
from support import sampling, servers

BYTES_PER_WORKER = 3 << 30  # a pytest worker grows to about 1 GiB, and its servers take the rest
MOST_WORKERS = 12  # on a GPU, each worker's server takes about 1 GB of its memory

_names = itertools.count()


def share(text):
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError("it must be more than 0 and at most 1")
    return float(text)


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        choices=["cpu", "cuda", "emulated"],
        help="by default cpu, and cuda if there is a GPU; emulated runs GPU plans on the host",
    )
    parser.addoption(
        "--sample",
        type=share,
        default=1,
        help="the share of the tests to run with --device emulated, such as 0.2; by default all",
    )
    parser.addoption("--sample-seed", type=int, default=0, help="chooses the tests of --sample")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        devices = metafunc.config.getoption("device") or servers.available_devices()
        metafunc.parametrize("device", devices, scope="session")


def pytest_configure(config):
    config.addinivalue_line("markers", "on_device: uses the server of each device under test")
    for name in ("OUTBOARD_ADDRESS", "OUTBOARD_TOKEN"):  # tests use only servers of their own
        os.environ.pop(name, None)
    # Threads of OpenBLAS and OpenMP spin while they wait, on the cores that other workers need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    cores = yield
    fitting = psutil.virtual_memory().available // BYTES_PER_WORKER
    return max(1, min(cores, fitting, MOST_WORKERS))


@pytest.hookimpl(tryfirst=True)  # so that -m sees the marker, and -k does not change the sample
def pytest_collection_modifyitems(config, items):
    on_device = [item for item in items if "device" in item.fixturenames]
    for item in on_device:
        item.add_marker("on_device")

    emulated = {item.nodeid for item in on_device if item.callspec.params["device"] == "emulated"}
    left_out = emulated - sampling.sample(emulated, config.option.sample, config.option.sample_seed)
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in left_out])
    items[:] = [item for item in items if item.nodeid not in left_out]


def pytest_terminal_summary(terminalreporter, config):
    if (share := config.option.sample) < 1:
        options = f"--sample {share} --sample-seed {config.option.sample_seed}"
        terminalreporter.write_line(f"The emulated GPU ran a sample of its tests: {options}")


@pytest.fixture(scope="session")
def server(device):
    with servers.running(device) as started:
        yield started


@pytest.fixture(scope="session")
def client(server):
    with ob.connect(server.address, server.token) as connected:
        yield connected


@pytest.fixture
def ws(client):
    workspace = client.workspace(f"test-{next(_names)}")
    yield workspace
    with contextlib.suppress(ob.WorkspaceNotFoundError):
        client.delete_workspace(workspace.name)
