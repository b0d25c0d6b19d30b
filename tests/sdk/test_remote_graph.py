"""The one call path: a graph registers itself, and a failed step raises."""

import gc
import weakref

import numpy as np
import pytest

import outboard as ob
from outboard._src.transport.remote_graph import MAX_ATTEMPTS, RemoteGraph
from outboard_protocol import graph
from support.graphs import block, op

X = np.ones(2, np.float32)
UNKNOWN_HANDLE = "0" * 64


@pytest.fixture
def encodings():
    return []


@pytest.fixture
def adding(ws, encodings):
    def encode():
        encodings.append(1)
        return graph.encode(block("a b", [op("y", "Add", "a b")], "y"))

    return lambda: RemoteGraph(ws._remote, encode, "adding")


def test_graphs_with_one_key_are_encoded_only_when_the_server_lacks_them(ws, adding, encodings):
    (held,) = ws._remote.session.new_tensors(1)
    assert adding().run([X, X], hold=[held]) == []
    assert adding().run([held, X])[0].tolist() == [3, 3]
    assert len(encodings) == 1
    ws._remote.handles["adding"] = UNKNOWN_HANDLE
    assert adding().run([held, held])[0].tolist() == [4, 4]
    assert len(encodings) == 2


def test_a_graph_that_the_server_keeps_forgetting_ends_in_an_error(
    ws, adding, encodings, monkeypatch
):
    monkeypatch.setattr(ws._remote, "register", lambda _: UNKNOWN_HANDLE)
    with pytest.raises(ob.GraphNotFoundError):
        adding().run([X, X])
    assert len(encodings) == MAX_ATTEMPTS


def test_a_step_that_was_sent_again_frees_its_inputs_without_the_collector(ws, adding):
    ws._remote.handles["adding"] = UNKNOWN_HANDLE
    x = X.copy()
    reference = weakref.ref(x)
    gc.disable()
    try:
        adding().run([x, X])
        del x
        assert reference() is None
    finally:
        gc.enable()
