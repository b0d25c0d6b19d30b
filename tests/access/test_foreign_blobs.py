"""Functions and eager operations that read the blobs of other workspaces."""

import concurrent.futures
import contextlib

import numpy as np
import pytest

import outboard as ob
from outboard_protocol import graph as graphs
from outboard_protocol.v1 import functions_pb2
from outboard_protocol.v1.functions_pb2_grpc import FunctionsStub
from support import onnx_models
from support.jobs import FOREVER, eventually
from support.servers import TeamServer

ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)
MIB = 1 << 20


@pytest.fixture
def data(ada):
    ws = ada.workspace("data")
    ws.feed("rows", ROWS)
    return ws


@pytest.fixture
def lent(ada, bob, data):
    data.share(bob.user)
    return bob.workspace(f"{ada.user}/data")


def summing(ws, data):
    """A step that adds the sum of the other workspace's rows to a blob."""
    ws.feed("total", np.float32(0))

    @ws.function
    def step():
        ws["total"] = ws["total"] + data["rows"][:4].sum()
        return ws["total"]

    return step


def test_calls_and_maps_read_the_blob_as_it_is_now(bob, data, lent):
    ws = bob.workspace("model")
    ws.feed("rows", -ROWS)  # It has the same name as the other's.
    pick = ws.function(lambda i: (lent["rows"][i], ws["rows"][i], len(lent["rows"])))
    np.testing.assert_equal(pick(np.int64(1)), (ROWS[1], -ROWS[1], 4))
    data.feed("rows", 2 * ROWS[:3])
    got = list(pick.map((np.int64(i),) for i in range(3)))
    np.testing.assert_equal(got, [(2 * ROWS[i], -ROWS[i], 3) for i in range(3)])


def test_branches_loops_and_gradients_see_it(ada, data):
    @ada.workspace("model").function
    def function(x):
        total, _ = ob.scan(lambda t, i: (t + data["rows"][i] * x, None), 0 * x, np.arange(4))
        loss = ob.cond(x[0] > 0, lambda: (total * data["rows"][0]).sum(), lambda: x[0])
        return ob.grad(loss, x)

    np.testing.assert_array_equal(function(np.ones(3, np.float32)), ROWS.sum(0) * ROWS[0])


def test_a_saved_function_reads_with_the_rights_of_whoever_runs_it(ada, bob, data):
    ws = ada.workspace("model")
    summing(ws, data).save("step")
    ws.share(bob.user)
    step = bob.workspace(f"{ada.user}/model").fork("mine").load_function("step")
    bob.workspace("data").feed("rows", 0 * ROWS)  # The function means Ada's, whoever runs it.
    with pytest.raises(ob.WorkspaceNotFoundError, match=f"not shared with {bob.user}"):
        step()
    data.share(bob.user)
    assert (step(), step()) == (66, 132)
    data.share(bob.user, "call")
    with pytest.raises(ob.PermissionDeniedError, match="only for calls"):
        step()


def save_by_hand(ws, name, nodes, outputs):
    """Save a graph without arguments, as a client of the user's own making could."""
    tree = functions_pb2.Tree
    results = tree(tuple=tree.Items(items=[tree(tensor={}) for _ in outputs]))
    interface = functions_pb2.Interface(arguments=tree(dict={}), results=results)
    header = functions_pb2.SavedFunction(name=name, interface=interface)
    encoded = graphs.encode(graphs.Graph([], nodes, outputs))
    ws._remote.upload_graph(FunctionsStub, "SaveFunction", header, encoded)


@pytest.mark.parametrize("claims", [False, True], ids=["plain", "naming another author"])
def test_a_function_cannot_read_what_its_author_may_not(ada, bob, data, claims):
    ws = bob.workspace("trap")
    ws.share(ada.user, "write")
    where = {"workspace": f"{ada.user}/data", "blob": "rows"}
    where |= {"authors": [ada.user]} if claims else {}
    body = graphs.Graph([], [graphs.Node("outboard", "ReadForeign", [], ["x"], where)], ["x"])
    save_by_hand(ws, "step", [graphs.Node("outboard", "Call", [], ["@loot"], {"body": body})], [])
    with pytest.raises(ob.PermissionDeniedError, match=f"{bob.user}, who saved"):
        ada.workspace(f"{bob.user}/trap").load_function("step")()
    assert not ws.blobs()


def test_a_function_stops_reading_when_its_author_loses_the_right(ada, bob, data, lent):
    ws = bob.workspace("model")
    summing(ws, lent).save("step")
    ws.function(lambda: lent["rows"].sum()).save("sum")
    ws.share(ada.user, "write")
    shared = ada.workspace(f"{bob.user}/model")
    step, total = shared.load_function("step"), shared.load_function("sum")
    step.save("saved again")
    nested = ada.workspace("own").function(lambda: total() + 1)
    forked = shared.fork("fork").load_function("step")
    assert (step(), nested(), forked()) == (66, 67, 66)
    ws.checkpoint("before")
    job = step.start(**FOREVER)

    data.unshare(bob.user)
    with pytest.raises(ob.PermissionDeniedError, match=f"{bob.user}, who saved"):
        job.wait(timeout=30)
    ws.restore("before")
    again = shared.load_function("saved again")
    for call in step, again, nested, forked, lambda: step.start(steps=1).wait(timeout=30):
        with pytest.raises(ob.PermissionDeniedError, match=f"{bob.user}, who saved"):
            call()
    assert ws.fetch("total") == 66
    data.share(bob.user)
    assert step() == 132


def test_a_function_of_another_workspace_cannot_reach_the_blobs_of_its_caller(ada, bob, data):
    ws = bob.workspace("library")
    ws.feed("rows", -ROWS)
    ws.share(ada.user)
    body = graphs.Graph([], [], ["@rows"])
    save_by_hand(ws, "f", [graphs.Node("outboard", "Call", [], ["x"], {"body": body})], ["x"])
    function = ada.workspace(f"{bob.user}/library").load_function("f")
    np.testing.assert_array_equal(function()[0], -ROWS)
    with pytest.raises(ob.TracingError, match="only in its own workspace"):
        data.function(lambda: function())()


def test_saving_follows_the_blobs_present_shape(ada, data):
    ws = ada.workspace("model")
    mean = ws.function(lambda: data["rows"].sum() / int(data["rows"].shape[0]))
    assert mean() == 66 / 4
    data.feed("rows", ROWS[:2])
    mean.save("mean")
    assert ws.load_function("mean")() == 15 / 2


def test_a_shape_from_the_list_of_blobs_is_not_kept_when_it_changes(ada, data):
    count = ada.workspace("model").function(lambda: data.blobs()["rows"].shape[0] + data["rows"][0])
    assert count()[0] == 4
    data.feed("rows", ROWS[:2])
    assert count()[0] == 2


def test_a_model_of_another_workspace_is_followed_when_it_is_replaced(ada, data, tmp_path):
    def load(operator):
        text = f"m (float[3] x) => (float[3] y) {{ y = {operator}(x, w) }}"
        path = onnx_models.save(onnx_models.parse(text, w=ROWS[1]), tmp_path / "m.onnx")
        return data.load_onnx(path, replace=True)

    model = load("Add")
    assert model.blobs == ["m/w"]
    apply = ada.workspace("student").function(lambda x: model(x)["y"])
    np.testing.assert_array_equal(apply(ROWS[2]), ROWS[2] + ROWS[1])
    load("Mul")
    np.testing.assert_array_equal(apply(ROWS[2]), ROWS[2] * ROWS[1])


def test_a_stranger_learns_nothing(ada, bob, data):
    ws = bob.workspace("model")

    def refusal(name):
        with pytest.raises(ob.WorkspaceNotFoundError) as run:
            ws.function(lambda: data[name])()
        with pytest.raises(ob.WorkspaceNotFoundError) as description:
            ws.function(lambda: data[name].shape)()
        return {str(run.value), str(description.value)}

    seen = refusal("rows") | refusal("row")
    ada.delete_workspace("data")
    assert len(seen | refusal("rows")) == 1


def test_a_reader_is_told_of_a_missing_blob(bob, lent):
    with pytest.raises(ob.BlobNotFoundError, match=r"/data', there is no blob 'row'; did you mean"):
        bob.workspace("model").function(lambda: lent["row"])()


def test_assigning_is_refused(ada, data):
    def whole():
        data["rows"] += 1

    def part():
        data["rows"][0] = 1

    for body in (whole, part):
        with pytest.raises(ob.TracingError, match=r"only read the blobs of 'data'.*assign 'rows'"):
            ada.workspace("model").function(body)()
    np.testing.assert_array_equal(data.fetch("rows"), ROWS)


def test_two_users_workspaces_of_one_name_are_two(bob, data, lent):
    ws = bob.workspace("data")
    ws.feed("rows", 0 * ROWS)
    assert ws.function(lambda: data["rows"].sum())() == 66


@pytest.mark.parametrize("how", ["unshare", "delete"])
def test_a_job_ends_when_it_may_no_longer_read(ada, bob, data, lent, how):
    ws = bob.workspace("model")
    job = summing(ws, lent).start(**FOREVER)
    eventually(lambda: ws.fetch("total") > 0)
    data.unshare(bob.user) if how == "unshare" else ada.delete_workspace("data")
    with pytest.raises(ob.WorkspaceNotFoundError, match=f"the run reads '{ada.user}/data', which"):
        job.wait(timeout=30)


def test_a_workspace_that_is_made_anew_is_the_one_that_is_read(ada, data):
    step = summing(ada.workspace("model"), data)
    assert step() == 66
    ada.delete_workspace("data")
    ada.workspace("data").feed("rows", np.float32([1, 2]))
    assert step() == 69


def test_workspaces_that_train_and_read_each_other_see_whole_states(ada):
    pair = ada.workspace("a"), ada.workspace("b")
    for ws in pair:
        ws.feed("up", np.zeros(1000, np.int64))
        ws.feed("down", np.zeros(1000, np.int64))

    def train(ws, other):
        @ws.function
        def step():
            ws["up"][:500] = ws["up"][:500] + 1  # This is written in place.
            ws["down"] = -ws["up"]
            return abs(other["up"] + other["down"]).sum()

        return {int(total) for total in step.map(() for _ in range(150))}

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(train, pair, pair[::-1])) == [{0}, {0}]


def test_the_reader_pays_nothing(ada, new_user, team):
    team.token("poor", memory_quota=2 * MIB)
    poor, data = team.connect("poor"), ada.workspace("data")
    data.feed("rows", np.ones((8, MIB), np.uint8))
    data.share("poor")
    lent = poor.workspace(f"{ada.user}/data")
    ws = poor.workspace("model")
    assert ws.function(lambda i: lent["rows"][i, :5].sum())(np.int64(3)) == 5
    rows = lent["rows"]
    assert rows[ws.tensor([1, 2]), :5].sum().item() == 10
    assert ws.function(lambda x: x[0, :5].sum())(rows).item() == 5
    data["rows"][0] = 7
    assert data.fetch("rows", (0, 0)) == 7
    with pytest.raises(ob.QuotaError):  # Only the reader keeps the old value now, and pays for it.
        ws.tensor(1)
    del rows
    assert eventually(lambda: succeeds(lambda: lent["rows"][0, 0].item())) == 7


def succeeds(call):
    with contextlib.suppress(ob.QuotaError):
        return call()


def test_an_eager_read_of_a_large_blob_keeps_its_value(data):
    data.feed("large", np.zeros(MIB, np.uint8))
    before = data["large"]
    data["large"][:5] = 1
    between = data["large"]
    data.feed("large", np.full(MIB, 2, np.uint8))
    assert [x[:10].sum().item() for x in (before, between, data["large"])] == [0, 5, 20]


def test_eager_training_on_anothers_data_changes_only_its_own_parameters(bob, data, lent):
    ws, weights = bob.workspace("model"), np.float32([1, 0, -1])
    ws.feed("w", weights)
    data.feed("w", 2 * weights)
    optimizer = ob.optim.SGD(ws, ["w"], lr=1.0)
    batch = lent["rows"][[0, 2]]
    optimizer.minimize((batch @ ws.parameter("w") + batch @ lent.parameter("w")).sum())
    np.testing.assert_array_equal(ws.fetch("w"), weights - ROWS[0] - ROWS[2])
    data.unshare(bob.user)
    with pytest.raises(ob.NotFoundError):
        ws.function(lambda x: x + 1)(batch)


def test_another_users_eager_tensor_is_refused(bob, data):
    with pytest.raises(ob.InvalidArgumentError, match="another server or user"):
        bob.workspace("model")["x"] = data["rows"]


def test_a_job_evaluates_on_it(bob, lent):
    ws = bob.workspace("model")
    evaluate = ws.function(lambda: ws["total"] / lent["rows"].sum())
    job = summing(ws, lent).start(steps=4, evaluate=evaluate, evaluate_every=2)
    job.wait(timeout=30)
    assert [entry.evaluation for entry in job.history()] == [None, 2, None, 4]


def test_a_job_goes_on_after_a_kill_under_a_quota_that_fits_only_one_workspace(tmp_path):
    with TeamServer(tmp_path) as server:
        server.token("ada", memory_quota=12 * MIB)
        ada = server.connect("ada")
        data = ada.workspace("data")
        data.feed("rows", np.ones(2 * MIB, np.float32))
        data.save()
        ws = ada.workspace("model")
        ws.feed("ballast", np.zeros(6 * MIB, np.uint8))
        job = summing(ws, data).start(**FOREVER)
        eventually(lambda: ws.fetch("total") > 40)
        ws.save()
        server.kill()
        server.start()
        ws = server.connect("ada").workspace("model")
        before = ws.fetch("total")
        eventually(lambda: ws.fetch("total") > before + 40)
        for path in tmp_path.rglob("*"):  # Whatever is loaded again from now on fails.
            if path.is_file() and path.stat().st_size >= 8 * MIB:
                path.unlink()
        before = ws.fetch("total")
        eventually(lambda: ws.fetch("total") > before + 2000)
        assert ws.job(job.id).status == "running"
