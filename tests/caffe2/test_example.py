import re

import pytest

from support import servers


def test_the_example_learns_digits_and_leaves_no_workspace(server, client, device):
    if device == "emulated":
        pytest.skip("too slow on the stand-in for a GPU")
    servers.need_module("sklearn")
    before = client.workspaces()
    script = (servers.ROOT / "examples/caffe2_digits.py").read_text()
    printed = servers.run_python(script, env=server.environment)
    assert "fused net: Conv Relu Conv Relu MaxPool FC" in printed
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 96
    assert client.workspaces() == before
