import gc

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import outboard as ob
from outboard import onnx_backend
from support import servers
from support.onnx_models import dense, dense_output, normal, parse

X = normal(3, 64, seed=9)


@pytest.fixture
def backend(server, monkeypatch):
    monkeypatch.setenv("OUTBOARD_ADDRESS", server.address)
    monkeypatch.setenv("OUTBOARD_TOKEN", server.token)
    return onnx_backend


def test_inputs_and_outputs_go_by_position_or_name(backend):
    prepared = backend.prepare(dense())
    for inputs in (X, [X], {"x": X}):
        outputs = prepared.run(inputs)
        assert outputs["y"] is outputs[0]
        assert_allclose(outputs[0], dense_output(X), atol=1e-5)


def test_a_single_node(backend):
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    assert_array_equal(backend.run_node(node, [X, X])[0], np.zeros_like(X))


def test_workspaces_go_with_their_models(backend, client):
    gc.collect()
    backend.prepare(dense()).close()  # This clears what earlier tests dropped.
    before = client.workspaces()
    prepared = backend.prepare(dense())
    assert len(client.workspaces()) == len(before) + 1
    del prepared
    with pytest.raises(ob.GraphError):
        backend.prepare(parse("m (float[2] x) => (y) { y = Nonsense(x) }"))
    assert client.workspaces() == before


def test_the_collector_makes_no_call_since_it_may_run_inside_another(backend, client):
    before = set(client.workspaces())
    cycle = [backend.prepare(dense())]
    (name,) = set(client.workspaces()) - before
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert name in client.workspaces()
    backend.prepare(dense()).close()
    assert name not in client.workspaces()


def test_it_claims_a_gpu_only_if_the_server_has_one(backend, client):
    assert backend.supports_device("CPU")
    assert backend.supports_device("CUDA") == client.device.startswith("cuda")


def test_without_an_address_it_starts_a_server():
    code = """if True:
        import numpy, onnx, outboard.onnx_backend as backend
        print(*backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [numpy.arange(3)]))"""
    assert servers.run_python(code) == "[ 0 -1 -2]\n"
