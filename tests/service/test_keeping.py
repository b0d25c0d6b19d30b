"""Steps that carry some outputs, hold others and send the rest, each applied exactly once."""

import random
import signal
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import outboard as ob
from outboard._src.transport.remote_graph import RemoteGraph, StepOptions
from outboard_protocol import graph
from outboard_server.state.receipts import CallId, Receipts
from support import servers
from support.graphs import block, constant, endless_loop, op
from support.proxy import Ambush, Proxy

ZEROS = np.zeros(1024, np.float32)
ONE = constant("one", 1, np.float32)


def stepper(ws, inputs, nodes, outputs, **options):
    """A function that runs the graph, and gives the held outputs and then the fetched ones."""
    body = block(inputs, nodes, outputs)
    remote, options = RemoteGraph(ws._remote, lambda: graph.encode(body)), StepOptions(**options)

    def run(*values, hold=None):
        count = len(body.outputs) - options.carried - options.fetched
        hold = hold or ws._remote.session.new_tensors(count)
        return hold + remote.run(values, options, hold)

    return run


def upload(ws, array):
    return stepper(ws, "x", [], "x")(array)[0]


def read(ws, held):
    return stepper(ws, "x", [], "x", fetched=1)(held)[0]


def counting(ws, assigns=False):
    """Adds 1 to its input, holds the old value, and sends the new one."""
    nodes = [ONE, op("new", "Add", "x one"), *[op("@count", "Add", "@count one")] * assigns]
    return stepper(ws, "x", nodes, "new x new", carried=1, fetched=1)


def test_one_step_assigns_carries_holds_and_fetches(ws):
    ws.feed("w", ZEROS + 5)
    nodes = [op("y", "Add", "a fed"), op("old", "Identity", "@w"), op("@w", "Mul", "@w y")]
    step = stepper(ws, "a b fed", nodes, "y a  y y a old fed  y b @w", carried=2, fetched=3)
    a, b = upload(ws, ZEROS + 1), upload(ws, ZEROS + 7)
    *held, y, old_b, w = step(a, b, ZEROS + 2)
    assert [(x.spec.dtype, x.spec.shape) for x in held] == [(np.float32, (1024,))] * 5
    assert [read(ws, x)[0] for x in (a, b, *held)] == [3, 1, 3, 3, 1, 5, 2]
    assert [y[0], old_b[0], w[0], ws.fetch("w")[0]] == [3, 7, 15, 15]


def test_a_carried_input_need_not_be_read(ws):
    x, step = upload(ws, ZEROS), stepper(ws, "x new", [], "new", carried=1)
    for value in range(3):
        assert step(x, ZEROS + value) == []
        assert_array_equal(read(ws, x), ZEROS + value)


def test_a_write_in_place_changes_no_tensor_that_began_as_an_alias(ws):
    write = op("y", "ScatterElements", "x index value")
    shape = constant("shape", [32, 32])
    views = [shape, op("square", "Reshape", "x shape"), constant("flat", [-1])]
    views += [op("view", "Reshape", "square flat"), op("@w", "Identity", "x")]
    steps = [
        stepper(ws, "x index value", [write], "y", carried=1),
        stepper(ws, "x index value", [write], "y x y y y", carried=1, fetched=1),
        stepper(ws, "x index value", views, "x view @w"),
        stepper(ws, "x index value", [], "@w"),
    ]
    ws.feed("w", ZEROS)
    tensors, blob, rng = [(upload(ws, ZEROS), ZEROS)], ZEROS, random.Random(0)
    for number in range(1, 31):
        k, kind = rng.randrange(len(tensors)), rng.randrange(4)
        (x, old), new = tensors[k], tensors[k][1].copy()
        new[number] = number
        outputs = steps[kind](x, np.int64([number]), np.float32([number]))
        tensors[k], blob = (x, new if kind < 2 else old), old if kind == 2 else blob
        tensors += zip(outputs, [[], [old, new, new], [old] * 3, [blob]][kind], strict=False)
        tensors = rng.sample(tensors, min(len(tensors), 6))
        for held, expected in tensors:
            assert_array_equal(read(ws, held), expected)
        assert_array_equal(ws.fetch("w"), blob)


def test_a_step_that_fails_changes_nothing_and_its_handles_can_be_used_again(ws):
    ws.feed("w", ZEROS)
    nodes = [ONE, op("y", "Add", "x one"), op("@w", "Identity", "y"), op("z", "Gather", "y k")]
    step = stepper(ws, "x k", nodes, "y y z", carried=1, fetched=1)
    x, hold = upload(ws, ZEROS), ws._remote.session.new_tensors(1)
    with pytest.raises(ob.IndexOutOfRangeError) as caught:
        step(x, np.array(5000), hold=hold)
    assert (ob.took_effect(caught.value), read(ws, x)[0], ws.fetch("w")[0]) == (False, 0, 0)
    with pytest.raises(ob.TensorNotFoundError):
        read(ws, hold[0])
    assert step(x, np.array(5), hold=hold)[1] == read(ws, hold[0])[0] == 1


def test_bad_counts_and_handles_are_refused(ws):
    remote = RemoteGraph(ws._remote, lambda: graph.encode(block("x", [], "x x")))
    x, handles = upload(ws, ZEROS), ws._remote.session.new_tensors(2)
    with pytest.raises(ob.GraphError, match="2 outputs cannot carry 1 and fetch 2"):
        remote.run([x], StepOptions(carried=1, fetched=2), [])
    with pytest.raises(ob.InvalidArgumentError, match="must have hold_outputs"):
        remote.run([x], StepOptions(fetched=2))
    with pytest.raises(ob.InvalidArgumentError, match="consecutive"):
        remote.run([x], hold=handles[::-1])


def count_through_cuts(ws, proxy, assigns=False):
    x, step = upload(ws, ZEROS), counting(ws, assigns)
    proxy.cut_chance = 0.05
    for number in range(40):
        old, new = step(x)
        assert (read(ws, old)[0], new[0]) == (number, number + 1)
    assert proxy.cuts >= 3


@pytest.mark.parametrize("assigns", [False, True])
def test_steps_are_applied_once_through_random_cuts(server, ws, assigns):
    ws.feed("count", np.float32(0))
    with Proxy(server.address) as proxy, ob.connect(proxy.address, server.token) as client:
        count_through_cuts(client.workspace(ws.name), proxy, assigns)
    assert ws.fetch("count") == 40 * assigns


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with servers.TeamServer(tmp_path_factory.mktemp("data")) as server:
        with server.connect("ada") as ada:
            server.token("bob")
            ada.workspace("w").feed("count", 0)
            ada.workspace("w").share("bob", "read")
        yield server


@pytest.fixture(params=["ada", "bob"], ids=["owner", "reader"])
def ambushed(box, request):
    """A user's workspace through a proxy, that proxy, and the workspace without it."""
    token = box.token(request.param)
    with (
        Ambush(box.address) as proxy,
        ob.connect(proxy.address, token) as client,
        ob.connect(box.address, token) as watcher,
    ):
        yield client.workspace("ada/w"), proxy, watcher.workspace("ada/w")


@pytest.fixture
def ctrl_c():
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_a_step_whose_answer_is_lost_is_not_run_again(ambushed, size):
    ws, proxy, seen = ambushed
    x, step = upload(ws, np.zeros(size, np.float32)), counting(ws)
    revisions = dict(ws._remote.connection.channel.revisions)
    proxy.condition, proxy.strike = lambda: read(seen, x)[0] > 0, proxy.cut
    old, new = step(x)
    assert proxy.strike is None
    assert (read(ws, old).max(), new.max(), read(ws, x).max()) == (0, 1, 1)
    assert dict(ws._remote.connection.channel.revisions) == revisions  # So no snapshot is due.


def test_a_pipeline_carries_once_through_random_cuts(ambushed):
    ws, proxy, _ = ambushed
    total, step = ws.tensor(0), ws.function(lambda state: ([state[0] + 1], state[0]))
    proxy.cut_chance = 0.1
    assert [old for _, old in step._map_carrying([total], [()] * 300)] == list(range(300))
    assert (total.item(), proxy.cuts > 0) == (300, True)


def test_after_ctrl_c_a_step_that_took_effect_has_carried_and_held(ambushed, ctrl_c):
    ws, proxy, seen = ambushed
    x, hold = upload(ws, ZEROS + 1), ws._remote.session.new_tensors(1)
    proxy.condition = lambda: read(seen, x)[0] > 1
    proxy.strike = lambda: (ctrl_c(), time.sleep(0.2))
    with pytest.raises(KeyboardInterrupt) as caught:
        counting(ws)(x, hold=hold)
    assert (ob.took_effect(caught.value), read(ws, x)[0], read(ws, hold[0])[0]) == (True, 2, 1)


def test_after_ctrl_c_a_step_that_took_no_effect_has_changed_nothing(ambushed, ctrl_c):
    ws, _, _ = ambushed
    nodes = [constant("n", 0), *endless_loop("n").nodes, op("y", "Add", "x n")]
    x, step = upload(ws, np.array(7)), stepper(ws, "x", nodes, "y y", carried=1)
    threading.Timer(0.3, ctrl_c).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        step(x)
    assert (ob.took_effect(caught.value), read(ws, x)) == (False, 7)


@pytest.mark.parametrize("assigns", [False, True])
def test_held_outputs_are_in_no_snapshot(tmp_path, assigns):
    with servers.TeamServer(tmp_path) as server, server.connect("ada") as client:
        ws = client.workspace("w")
        ws.feed("count", np.float32(0))
        nodes = [ONE, op("y", "Add", "x one"), *[op("@count", "Add", "@count one")] * assigns]
        x = upload(ws, np.zeros(50_000, np.float32))
        (held,) = stepper(ws, "x", nodes, "y y", carried=1)(x)
        with server.connect("ada") as other:
            other.workspace("w").checkpoint("c")
        assert read(ws, held)[0] == 1
        assert max(path.stat().st_size for path in tmp_path.rglob("*")) < 100_000


COUNTING_COPIES = """
import pathlib, sys
from outboard_kernels.cpu import pieces
from outboard_kernels.cpu.backend import CpuBackend
from outboard_server.commands.embedded import serve_parent
from outboard_server.execution.device import Device, Devices

def copied(array, copy=pieces.copied):
    with pathlib.Path(sys.argv[1]).open("a") as log:
        print(array.nbytes, file=log)
    return copy(array)

pieces.copied = copied
serve_parent(Devices([Device(CpuBackend())]))
"""


def test_no_receipt_keeps_a_later_step_from_writing_in_place(tmp_path):
    with (
        servers.scripted(COUNTING_COPIES, tmp_path / "copies") as server,
        ob.connect(server.address, server.token) as client,
    ):
        ws = client.workspace("w")
        nodes = [ONE, op("y", "Add", "x one"), op("@w", "Identity", "one")]
        write = [op("y", "ScatterElements", "x index value")]
        (x,) = stepper(ws, "x", nodes, "y")(ZEROS)
        ws._remote.connection.changes.idle_sequences.clear()  # Nothing acknowledges that receipt.
        step = stepper(ws, "x index value", write, "y y", carried=1, fetched=1)
        for k in range(3):
            assert step(x, np.int64([k]), np.float32([0]))[0].sum() == len(ZEROS) - k - 1
        assert not (tmp_path / "copies").exists()
        (alias,) = stepper(ws, "x", [], "x")(x)
        step(x, np.int64([3]), np.float32([0]))
        assert ((tmp_path / "copies").read_text(), read(ws, alias)[3]) == (f"{ZEROS.nbytes}\n", 1)


def test_a_readers_receipts_do_not_crowd_out_the_owners():
    receipts, owners = Receipts(), CallId("ada/lane", 1, 1)
    receipts.record(owners, 1, None, True)
    for lane in range(4200):
        receipts.record(CallId(f"bob/{lane}", 1, 1), 1, None, False)
    assert (receipts.runs_of(owners), receipts.runs_of(CallId("bob/0", 1, 1))) == (1, 0)
    assert list(receipts.for_snapshot(0)) == ["ada/lane"]
