import pytest

from outboard.caffe2 import workspace


@pytest.fixture
def caffe2(client):
    """Points outboard.caffe2 at the server under test, in a fresh default workspace."""
    with workspace.ClientGuard(client):
        yield
