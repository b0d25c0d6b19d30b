import pytest

from support import onnx_models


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
