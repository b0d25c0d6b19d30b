"""These tests download large models, so they run only if the command line names this folder."""

from pathlib import Path

import pytest

from support import pretrained, servers

HERE = Path(__file__).parent


def pytest_collection_modifyitems(config, items):
    named = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
    if not any(path.resolve().is_relative_to(HERE.resolve()) for path in named):
        config.hook.pytest_deselected(items=[i for i in items if i.path.is_relative_to(HERE)])
        items[:] = [item for item in items if not item.path.is_relative_to(HERE)]


@pytest.fixture
def onnx_file():
    for name in ("onnxruntime", "onnxscript", "torch", "transformers"):
        servers.need_module(name)
    return pretrained.onnx_file
