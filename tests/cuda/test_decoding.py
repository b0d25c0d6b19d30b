"""What a GPU does for each token of a text."""

import json

import pytest

import outboard as ob
from support import decoders, servers
from support.onnx_models import save


@pytest.mark.parametrize("model", [decoders.decoder, decoders.grouped_decoder])
def test_a_token_is_one_launch_of_one_cuda_graph(tmp_path, model):
    with (
        servers.scripted(servers.COUNTING_GPU, tmp_path / "counts") as server,
        ob.connect(server.address, server.token) as client,
    ):
        loaded = client.workspace("w").load_onnx(save(model(), tmp_path / "m.onnx"))
        tokens = ob.Decoder(loaded, head_size=16).generate([1, 2, 3], 100, top_p=0.9)
        assert len(list(tokens)) == 100
    counts = json.loads((tmp_path / "counts").read_text())
    assert (counts["captures"], counts["graph launches"]) == (1, 99)
