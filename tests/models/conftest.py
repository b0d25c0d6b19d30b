import pytest

import outboard as ob
from support import onnx_models, servers


@pytest.fixture(scope="session")
def cpu_client():
    with servers.running("cpu") as server, ob.connect(server.address, server.token) as client:
        yield client


@pytest.fixture
def cpu_ws(cpu_client):
    """One device is enough for tests of how a file is read, which is the same on all."""
    yield cpu_client.workspace("files")
    cpu_client.delete_workspace("files")


@pytest.fixture
def load(ws, tmp_path):
    """Loads a ModelProto, or one in onnx's text format."""

    def load(model, opset=21, **weights):
        if isinstance(model, str):
            model = onnx_models.parse(model, opset, **weights)
        return ws.load_onnx(onnx_models.save(model, tmp_path / "m.onnx"), replace=True)

    return load


@pytest.fixture(params=[False, True], ids=["one file", "external data"])
def dense_file(request, tmp_path):
    return onnx_models.save(onnx_models.dense(), tmp_path / "dense.onnx", external=request.param)
