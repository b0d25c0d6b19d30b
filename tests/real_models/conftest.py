"""These tests download large models, so they run only if the command line names this folder."""

from pathlib import Path

import pytest

from support import pretrained, servers


def pytest_collection_modifyitems(config, items):
    pretrained.only_if_named(Path(__file__).parent, config, items)


@pytest.fixture
def onnx_file():
    for name in ("onnxruntime", "onnxscript", "torch", "transformers"):
        servers.need_module(name)
    return pretrained.onnx_file
