"""Our own framing of `data`, against protobuf's."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from outboard_protocol import framing, wire
from outboard_protocol.v1 import service_pb2 as pb

SIZES = [0, 1, 127, 128, 2**14 - 1, 2**14, 2**14 + 1, wire.CHUNK_BYTES, 2 * wire.CHUNK_BYTES + 1]
LARGE = bytes(range(256)) * 100


@pytest.mark.parametrize("size", SIZES)
def test_protobuf_reads_what_we_write_and_so_do_we(size):
    array = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    messages = list(framing.FEED_REQUESTS.write(pb.FeedRequest(name="x"), [array]))
    parsed = list(map(pb.FeedRequest.FromString, messages))
    frames = list(map(framing.FEED_REQUESTS.read, messages))
    names = ["x"] + [""] * (len(messages) - 1)
    assert [m.name for m in parsed] == [frame.header.name for frame in frames] == names
    assert b"".join(m.data for m in parsed) == b"".join(f.data for f in frames) == array.tobytes()


@pytest.mark.parametrize(
    "parts",
    [
        [{"name": "x", "data": LARGE}],
        [{"data": LARGE}, {"name": "x"}],
        [{"data": LARGE}, {"name": "x", "data": b"the last counts"}],
    ],
)
def test_fields_may_come_in_any_order(parts):
    serialized = b"".join(pb.FeedRequest(**part).SerializeToString() for part in parts)
    header, data = framing.FEED_REQUESTS.read(serialized)
    assert (header.name, data) == ("x", pb.FeedRequest.FromString(serialized).data)


@pytest.mark.parametrize(
    "serialized",
    [pb.FeedRequest(data=LARGE).SerializeToString()[:-1], b"\x1a" + b"\xff" * len(LARGE)],
    ids=["cut short", "endless length"],
)
def test_a_bad_length_is_malformed(serialized):
    with pytest.raises(DecodeError):
        framing.FEED_REQUESTS.read(serialized)
