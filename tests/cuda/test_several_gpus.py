"""A server with two of the host's stand-ins for a GPU."""

import numpy as np
import pytest

import outboard as ob
from support import servers

TWO_GPUS = """
from outboard_kernels.cuda.backend import CudaBackend
from outboard_server.commands.embedded import serve_parent
from outboard_server.execution.device import Device, Devices
from support.host_gpu import HostDriver

drivers = HostDriver(), HostDriver()
drivers[1].name = "cuda:1"
serve_parent(Devices([Device(CudaBackend(driver)) for driver in drivers]))
"""


@pytest.fixture
def client():
    with servers.scripted(TWO_GPUS) as server, ob.connect(server.address, server.token) as client:
        yield client


def test_a_new_workspace_goes_to_the_emptiest_unless_one_is_named(client):
    large = client.workspace("large")
    large.feed("x", np.zeros(1 << 20, np.uint8))
    others = [client.workspace(name).device for name in ("a", "b")]
    assert (large.device, others) == ("cuda:0", ["cuda:1", "cuda:1"])
    assert client.workspace("c", device="cuda:0").device == "cuda:0"
    with pytest.raises(ob.DeviceError, match="no 'cuda:2'"):
        client.workspace("d", device="cuda:2")
