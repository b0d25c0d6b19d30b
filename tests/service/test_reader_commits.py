"""A reader's commit, which on a GPU includes the launch, leaves the workspace to its writers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from outboard_protocol import graph
from outboard_server.compiler.decoding import decode_module
from outboard_server.execution.device import Devices
from outboard_server.execution.scheduling.callers import Caller
from outboard_server.state.transaction import Options, ReadOnlyTransaction
from support.engine import Engine


def test_a_writer_can_commit_while_a_reader_does():
    engine, x = Engine(), np.float32([1, 2])
    module = decode_module(*graph.encode(engine.traced(lambda x: x + 1, x)))

    def complete(change, _):
        pool.submit(engine.feed, "w", x).result(timeout=30)
        return change

    with ThreadPoolExecutor(1) as pool, Caller(engine.account):
        transaction = ReadOnlyTransaction(engine.workspace, module, Options(), complete)
        assert transaction.run(Devices([engine.device]), [x]).tensors[0].tolist() == [2, 3]
    assert engine.fetch("w").tolist() == [1, 2]
