import pytest

pytest.importorskip("torch")
# Autograd counts the devices at a process's first backward, so this is imported while collecting.
outboard_torch = pytest.importorskip("outboard.torch")


@pytest.fixture(scope="session", autouse=True)
def box(client):
    """The workspace of the device "outboard"."""
    workspace = client.workspace("pytorch")
    outboard_torch.use(workspace)
    return workspace


@pytest.fixture(autouse=True)
def within_reach_of_the_emulated_gpu(request, device):
    if device == "emulated" and request.path.stem not in (
        "test_indexing",
        "test_layers",
        "test_views",
    ):
        pytest.skip("whole programs have too many kernels for the emulated GPU")
