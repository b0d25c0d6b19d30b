"""Handles to models and saved functions follow what is stored under their names."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import outboard as ob
from support.onnx_models import parse, save

X = np.float32([[1, -1]])
EYE = np.eye(2, dtype=np.float32)


def mapped(function):
    return lambda x: list(function.map([x] * 3))[-1]


WAYS = {
    "arrays": lambda ws, f: f,
    "eager": lambda ws, f: lambda x: f(ws.tensor(x)),
    "with history": lambda ws, f: lambda x: f(ws.tensor(x, requires_grad=True)),
    "traced": lambda ws, f: ws.function(lambda x: f(x)),
    "mapped": lambda ws, f: mapped(ws.function(lambda x: f(x))),
}


@pytest.fixture
def theirs(ws, server):
    """The same workspace, as another client has it."""
    with ob.connect(server.address, server.token) as other:
        yield other.workspace(ws.name)


@pytest.fixture
def deploy(theirs, tmp_path):
    def deploy(text, **weights):
        theirs.load_onnx(save(parse(text, **weights), tmp_path / "m.onnx"), replace=True)

    return deploy


def layer(activation, weight="w"):
    return f"m (float[b, 2] x) => (y) {{ h = MatMul(x, {weight}) y = {activation}(h) }}"


@pytest.mark.parametrize("way", WAYS)
def test_a_model_follows_its_replacement_until_it_is_deleted(ws, theirs, deploy, way):
    deploy(layer("Relu"), w=EYE)
    model = ws.model("m")
    call = WAYS[way](ws, model)
    assert_allclose(call(X)["y"].tolist(), [[1, 0]])
    deploy(layer("Neg"), w=3 * EYE)
    assert_allclose(call(X)["y"].tolist(), -3 * X)
    deploy(layer("Abs", "v"), v=2 * EYE)
    assert_allclose(call(X)["y"].tolist(), [[2, 2]])
    theirs.delete_model("m")
    with pytest.raises(ob.ModelNotFoundError):
        call(X)


@pytest.mark.parametrize("way", WAYS)
def test_a_function_follows_its_replacement_until_it_is_deleted(ws, theirs, way):
    theirs.function(lambda x: x + 1).save("f", X)
    call = WAYS[way](ws, ws.load_function("f"))
    assert_allclose(call(X).tolist(), X + 1)
    theirs.function(lambda x: x * 3).save("f", X)
    assert_allclose(call(X).tolist(), X * 3)
    theirs.delete_function("f")
    with pytest.raises(ob.FunctionNotFoundError):
        call(X)


def test_a_handle_takes_the_inputs_of_the_replacement(ws, theirs, deploy):
    deploy("m (float a, float b) => (y) { y = Sub(a, b) }")
    model = ws.model("m")
    assert model(3, 1)["y"] == 2
    deploy("m (float b, float a) => (y) { y = Sub(a, b) }")
    assert model(3, 1)["y"] == -2
    deploy("m (double a, double b) => (y) { y = Add(a, b) }")
    assert model(0.1, 0.2)["y"] == 0.1 + 0.2
    deploy(layer("Relu"), w=EYE)
    assert (list(model.inputs), model.parameters) == (["x"], ["m/w"])
    theirs.delete_model("m")
    with pytest.raises(ob.ModelNotFoundError):
        _ = model.parameters


def test_a_saved_function_never_runs_an_old_graph_on_new_weights(ws, deploy):
    deploy(layer("Relu"), w=EYE)
    model = ws.model("m")
    serve = ws.function(lambda x: model(x)["y"])
    serve.save("serve", X)
    loaded = ws.load_function("serve")
    deploy(layer("Relu"), w=2 * EYE)
    assert_allclose(loaded(X), [[2, 0]])
    deploy(layer("Neg"), w=3 * EYE)
    with pytest.raises(ob.StaleGraphError, match=r"'serve'.*'m'.*save the function again"):
        loaded(X)
    serve.save("serve", X)
    assert_allclose(loaded(X), -3 * X)


def test_a_job_starts_with_the_replacement_and_fails_at_the_next(ws, deploy):
    deploy(layer("Relu"), w=EYE)
    model = ws.model("m")
    step = ws.function(lambda x: model(x)["y"])
    step(X)
    deploy(layer("Neg"), w=EYE)
    (job := step.start(X, steps=1)).wait()
    assert_allclose(job.results()[0], -X)
    endless = step.start(X, steps=10**12, every=10**12)
    deploy(layer("Abs"), w=EYE)
    with pytest.raises(ob.StaleGraphError, match="'m' has been replaced"):
        endless.wait()
