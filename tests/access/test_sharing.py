import concurrent.futures
import time

import numpy as np
import psutil
import pytest

import outboard as ob
from outboard_protocol import wire
from outboard_protocol.v1.workspaces_pb2 import ForkRequest
from outboard_protocol.v1.workspaces_pb2_grpc import WorkspacesStub
from support.graphs import endless_loop, registered


@pytest.fixture
def owned(ada):
    ws = ada.workspace("model")
    ws.feed("w", np.float32([1, 2]))
    return ws


@pytest.fixture
def shared(ada, bob, owned):
    """Ada's workspace, as Bob has it once she has given him this access."""

    def share(access):
        owned.share(bob.user, access)
        return bob.workspace(f"{ada.user}/model")

    return share


def double(ws):
    ws["w"] = 2 * ws["w"]


def test_a_workspace_is_private_and_each_user_has_their_own_names(ada, bob, owned):
    assert bob.workspaces() == []
    for name in ("model", "new"):
        with pytest.raises(ob.WorkspaceNotFoundError, match=r"is shared with you$"):
            bob.workspace(f"{ada.user}/{name}")
    with pytest.raises(ob.WorkspaceNotFoundError, match=r"no workspace 'mode'$"):
        bob.delete_workspace("mode")
    assert bob.workspace("model").blobs() == {}
    assert ada.workspaces() == ["model"]


def test_ones_own_workspace_is_the_same_with_its_owners_name(ada, owned):
    spelled = ada.workspace(f"{ada.user}/model")
    assert spelled.name == "model"
    assert owned.function(lambda: spelled["w"].sum())() == 3


def test_a_reader_computes_and_changes_nothing(ada, bob, owned, shared):
    ws = shared("read")
    assert bob.workspaces() == [ws.name] == [f"{ada.user}/model"]
    assert ws.function(lambda x: x @ ws["w"])(np.float32([1, 1])) == 3
    assert np.asarray(ws["w"] + 1).tolist() == [2, 3]
    for change in (ws.function(lambda: double(ws)), lambda: double(ws), lambda: ws.delete("w")):
        with pytest.raises(ob.PermissionDeniedError):
            change()
    assert owned.fetch("w").tolist() == [1, 2]


def test_a_writer_changes_it_and_only_the_owner_shares_or_deletes(bob, owned, shared, new_user):
    ws, third = shared("write"), new_user().user
    ws.function(lambda: double(ws))()
    assert owned.fetch("w").tolist() == [2, 4]
    for action in (lambda: ws.share(third), lambda: bob.delete_workspace(ws.name)):
        with pytest.raises(ob.PermissionDeniedError, match="only its owner"):
            action()
    owned.share(third)
    assert owned.grants() == {bob.user: "write", third: "read"}
    assert ws.grants() == {bob.user: "write"}


def test_unsharing_reaches_open_streams_and_eager_tensors(bob, owned, shared):
    ws = shared("read")
    total, held = ws.function(lambda: ws["w"].sum()), ws["w"]
    assert total() == 3
    owned.unshare(bob.user)
    for use in (total, lambda: np.asarray(held), lambda: ws.fetch("w"), lambda: ws.fork("f")):
        with pytest.raises(ob.WorkspaceNotFoundError):
            use()
    assert (bob.workspaces(), owned.grants()) == ([], {})


def test_taking_a_right_away_stops_an_endless_run(bob, owned, shared):
    ws = shared("write")
    ws.feed("count", 0)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        spinning = threads.submit(registered(ws, endless_loop(), timeout=30))
        time.sleep(0.3)
        owned.share(bob.user, "read")
        assert isinstance(spinning.exception(), ob.PermissionDeniedError)
    assert ws.fetch("count") == 0


def test_grants_survive_a_crash_and_do_not_pass_to_a_new_workspace(team, ada, bob, owned, shared):
    shared("read")
    ada.workspace("kept").share(bob.user)
    ada.workspace("replaced").share(bob.user)
    ada.delete_workspace("replaced")
    ada.workspace("replaced")
    owned.unshare(bob.user)
    team.kill()
    team.start()
    assert bob.workspaces() == [f"{ada.user}/kept"]


def test_bad_grants_are_refused(ada, bob, owned):
    for user, access, message in [
        ("nobody", "read", "no user 'nobody'"),
        (ada.user, "read", "owns"),
        (bob.user, "all", "'read' or 'write'"),
    ]:
        with pytest.raises(ob.InvalidArgumentError, match=message):
            owned.share(user, access)


def test_a_workspace_lives_on_the_device_that_is_named(ada):
    assert ada.workspace("w", device="cpu").device == "cpu"
    with pytest.raises(ob.DeviceError, match="no 'cuda:9'"):
        ada.workspace("other", device="cuda:9")
    with pytest.raises(ob.InvalidArgumentError, match="already on cpu"):
        ada.workspace("w", device="cuda:9")
    assert ada.workspaces() == ["w"]


def test_a_fork_is_private_and_outlives_its_source(ada, bob, owned, shared):
    fork = shared("read").fork("mine")
    assert (fork.name, fork.grants(), ada.workspaces()) == ("mine", {}, ["model"])
    ada.delete_workspace("model")
    assert fork.fetch("w").tolist() == [1, 2]


def test_neither_side_of_a_fork_sees_the_others_writes(client, ws):
    ws.feed("w", np.float32([1, 2]))
    step = ws.function(lambda: double(ws))
    for _ in range(3):  # until the plan writes in place
        step()
    fork = ws.fork(f"{ws.name}-fork")
    step()
    assert fork.fetch("w").tolist() == [8, 16]
    second = fork.fork(f"{ws.name}-second")
    fork.feed("w", np.float32([0, 0]))
    assert (ws.fetch("w").tolist(), second.fetch("w").tolist()) == ([16, 32], [8, 16])
    for each in (fork, second):
        client.delete_workspace(each.name)


def test_five_forks_use_one_copy_of_a_model(team, ada, owned, new_user):
    nbytes, people = 64 << 20, [new_user() for _ in range(5)]
    owned.feed("body", np.ones(nbytes // 4, np.float32))
    owned.function(lambda: owned["body"].max())()
    for person in people:
        owned.share(person.user)
    server = psutil.Process(team.process.pid)
    before = server.memory_info().rss
    for person in people:
        fork = person.workspace(f"{ada.user}/model").fork("tuned")
        fork["w"] = fork["w"] + fork["body"].max()
        assert fork.fetch("w").tolist() == [2, 3]
    assert server.memory_info().rss - before < nbytes
    for person in people:
        person.delete_workspace("tuned")


def test_a_fork_never_overwrites_and_counts_for_its_owners_quota(team, ada, bob, owned):
    ada.workspace("taken").feed("x", 1)
    for name in ("taken", "model"):
        with pytest.raises(ob.InvalidArgumentError, match="already"):
            owned.fork(name)
    assert list(ada.workspace("taken").blobs()) == ["x"]
    with pytest.raises(ob.PermissionDeniedError):
        owned.fork(f"{bob.user}/gift")
    team.token("small", memory_quota=2**20)
    owned.feed("body", np.zeros(2**21, np.uint8))
    owned.share("small")
    with pytest.raises(ob.QuotaError):
        team.connect("small").workspace(f"{ada.user}/model").fork("f")
    assert team.connect("small").workspaces() == [f"{ada.user}/model"]


def test_a_fork_that_is_sent_again_is_made_once(ada, owned):
    metadata = (*owned._remote.metadata, (wire.CALL_KEY, "lane.1"))
    for value in (5, 6):
        with owned._remote.connection.channel.stub(WorkspacesStub) as stub:
            stub.Fork(ForkRequest(name="f"), 30, metadata)
        owned.feed("w", value)
    assert ada.workspace("f").fetch("w").tolist() == [1, 2]


def test_a_readers_endless_run_does_not_hold_up_the_owner(owned, shared):
    ws = shared("read")
    spin = ws.function(
        lambda: ob.while_loop(lambda w: w[0] > 0, lambda w: w * 1, ws["w"]), timeout=3
    )
    with concurrent.futures.ThreadPoolExecutor() as threads:
        spinning = threads.submit(spin)
        time.sleep(1)
        owned.feed("w", np.float32([0, 0]))
        owned.save()
        assert not spinning.done()
        assert isinstance(spinning.exception(), ob.DeadlineError)
    assert spin().tolist() == [0, 0]
