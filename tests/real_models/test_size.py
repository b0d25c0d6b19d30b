import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import outboard as ob
from support import servers
from support.onnx_models import parse

ROWS, COLUMNS = 280_000, 1024
TABLE_BYTES = ROWS * COLUMNS * 4


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


@pytest.fixture
def huge_file(tmp_path):
    """Two tables, together over 2 GiB, that are zero but for their last rows."""
    model = parse("""huge (int64[n] rows) => (float[n, 1024] y) {
        from_a = Gather(a, rows)
        from_b = Gather(b, rows)
        y = Add(from_a, from_b)
    }""")
    tables = np.memmap(tmp_path / "tables", np.float32, "w+", shape=(2, ROWS, COLUMNS))
    tables[:, -1] = [[1], [2]]
    tables.flush()
    for number, name in enumerate("ab"):
        table = model.graph.initializer.add(name=name, dims=[ROWS, COLUMNS])
        table.data_type, table.data_location = onnx.TensorProto.FLOAT, onnx.TensorProto.EXTERNAL
        table.external_data.add(key="location", value="tables")
        table.external_data.add(key="offset", value=str(number * TABLE_BYTES))
    (tmp_path / "huge.onnx").write_bytes(model.SerializeToString())
    yield tmp_path / "huge.onnx"
    for file in tmp_path.iterdir():  # pytest would keep them
        file.unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.timeout(1200)
def test_a_model_over_2_gib_goes_both_ways_in_little_more_than_its_size(huge_file):
    with servers.running() as server, ob.connect(server.address, server.token) as client:
        ws = client.workspace("huge")
        ws.load_onnx(huge_file).export(exported := huge_file.with_name("exported.onnx"))
        ws.delete_model("huge")
        assert_array_equal(ws.load_onnx(exported)([0, -1])["y"][:, 0], [0, 3])
        assert peak_bytes(server.process) < 1.2 * 2 * TABLE_BYTES
