"""What forks share is in memory once, on disk once, and charged once to each owner."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import outboard as ob
from support.gpus import GpuServer
from support.meters import overview, resident_bytes, usage
from support.servers import TeamServer

MIB = 1 << 20
QUOTA = 16 * MIB
USERS = "ada", "bob"


def charged(server, user):
    row = usage(server, user)
    return row.memory_used, row.disk_used


def on_disk(server):
    statuses = [path.stat() for path in server.data.rglob("*.safetensors")]
    return sum({status.st_ino: status.st_size for status in statuses}.values())


def restart(server):
    server.kill()
    server.start()


class Model:
    """Does things to a server, and knows which value each blob has. A value is its own number."""

    def __init__(self, server, seed):
        self.server, self.random, self.numbers = server, random.Random(seed), itertools.count(1)
        self.clients = {user: server.connect(user) for user in USERS}
        self.blobs, self.sizes, self.loaded = {}, {}, set()  # A workspace is (user, name).

    def open(self, workspace):
        self.loaded.add(workspace)
        return self.clients[workspace[0]].workspace(workspace[1])

    def new_value(self, size):
        self.sizes[value := next(self.numbers)] = size
        return value

    def feed(self, workspace):
        name = self.random.choice("abc")
        value = self.new_value(self.random.choice([1 << 14, 1 << 15]))
        self.open(workspace).feed(name, np.full(self.sizes[value], value, np.int32))
        self.blobs.setdefault(workspace, {})[name] = value

    def step(self, workspace):
        ws, blobs = self.open(workspace), self.blobs[workspace]
        for name in self.some_blob(workspace):
            old, blobs[name] = blobs[name], self.new_value(self.sizes[blobs[name]])
            ws.function(lambda by, name=name: ws.__setitem__(name, ws[name] + by))(
                np.int32(blobs[name] - old)
            )

    def delete_blob(self, workspace):
        for name in self.some_blob(workspace):
            self.open(workspace).delete(name)
            del self.blobs[workspace][name]

    def fork(self, workspace):
        """Fork it for either user, and half of the time from a checkpoint before a feed."""
        user, name = fork = self.random.choice(USERS), f"fork{next(self.numbers)}"
        ws, self.blobs[fork] = self.open(workspace), dict(self.blobs[workspace])
        if checkpoint := self.random.choice(["before", None]):
            ws.checkpoint(checkpoint)
            self.feed(workspace)
        if user != workspace[0]:
            ws.share(user)
        self.clients[user].workspace("/".join(workspace)).fork(name, checkpoint=checkpoint or ...)
        if checkpoint:
            ws.delete_checkpoint(checkpoint)
        self.loaded.add(fork)

    def restore(self, workspace):
        ws, before = self.open(workspace), dict(self.blobs[workspace])
        ws.checkpoint("before")
        self.step(workspace)
        ws.restore("before")
        ws.delete_checkpoint("before")
        self.blobs[workspace] = before

    def delete(self, workspace):
        self.clients[workspace[0]].delete_workspace(workspace[1])
        self.loaded.discard(workspace)
        del self.blobs[workspace]

    def move(self, workspace):
        devices = ["cpu", *(f"cuda:{number}" for number in range(self.server.gpus))]
        self.open(workspace).move(self.random.choice(devices))

    def unload(self, workspace):
        """Fill its owner's quota, which leaves room for none of their workspaces."""
        client = self.clients[workspace[0]]
        client.workspace("filler").feed("x", np.zeros(QUOTA - 8192 - 257, np.uint8))
        client.delete_workspace("filler")
        self.loaded = {each for each in self.loaded if each[0] != workspace[0]}

    def restart(self, _):
        for workspace in self.loaded:
            self.open(workspace).save()
        restart(self.server)
        self.loaded = set()

    def read(self, workspace):
        ws = self.open(workspace)
        found = {name: np.unique(ws.fetch(name)).tolist() for name in ws.blobs()}
        assert found == {name: [value] for name, value in self.blobs[workspace].items()}

    def some_blob(self, workspace):
        return self.random.sample(sorted(self.blobs[workspace]), bool(self.blobs[workspace]))

    def size_of(self, workspaces):
        tables = [self.blobs[workspace] for workspace in workspaces]
        distinct = {value for table in tables for value in table.values()}
        overhead = sum(8192 + 257 * len(table) for table in tables)
        return overhead + sum(4 * self.sizes[value] for value in distinct)

    def check(self):
        for user in USERS:
            own = {workspace for workspace in self.blobs if workspace[0] == user}
            expected = self.size_of(own & self.loaded), self.size_of(own)
            assert charged(self.server, user) == expected
        if not self.server.gpus:
            seen = overview(self.server, "root")
            cached = sum(user.memory_cached for user in seen.users)
            assert seen.memory_used - cached == self.size_of(self.loaded)


@pytest.mark.parametrize(("seed", "gpus"), [(1, 0), (2, 2)])
def test_charges_equal_the_bytes_of_distinct_tensors(tmp_path, seed, gpus):
    server = GpuServer(tmp_path / "data", "--quota", QUOTA)
    server.gpus = gpus
    with server:
        server.token("root", is_admin=True)
        model = Model(server, seed)
        actions = [model.feed, model.step, model.fork, model.read, model.move] * 3
        actions += [model.delete_blob, model.restore, model.delete, model.unload] * 2
        for _ in range(3):
            model.feed(("ada", "base"))
        before, after = (model.random.sample(actions, len(actions)) for _ in range(2))
        for action in *before, model.restart, *after:
            if not model.blobs:
                model.feed(("ada", "base"))
            action(model.random.choice(sorted(model.blobs)))
            model.check()
        for action in model.read, model.delete:
            for workspace in sorted(model.blobs):
                action(workspace)
                model.check()
        assert [charged(server, user) for user in USERS] == [(0, 0)] * 2
        assert on_disk(server) == 0


def test_three_jobs_have_one_data_set_in_memory_through_a_kill(tmp_path):
    nbytes = 100 * MIB
    options = "--quota", 150 * MIB, "--disk-quota", 250 * MIB
    with TeamServer(tmp_path, *options) as server:
        ada, empty = server.connect("ada"), resident_bytes(server)
        base = ada.workspace("base")
        base.feed("data", np.ones((nbytes // 1024, 256), np.float32))
        base.feed("w", np.float32(0))
        base.checkpoint("start")
        jobs = []
        for name, checkpoint in ("a", ...), ("b", ...), ("c", "start"):
            ws = base.fork(name, checkpoint=checkpoint)
            ws.checkpoint("start")
            step = ws.function(lambda ws=ws: ws.__setitem__("w", ws["w"] + ws["data"][7].max()))
            judged = {"evaluate": lambda ws=ws: ws["w"], "evaluate_every": 10**9, "keep_best": True}
            jobs.append(step.start(steps=10**9, every=10**9, **judged))
        restart(server)
        for job in jobs:
            done = job.steps_done
            while job.steps_done == done:
                assert (job.status, job.waiting) == ("running", None)
        assert base.fetch("w") == 0
        peak = Path(f"/proc/{server.process.pid}/status").read_text().partition("VmHWM:")[2]
        assert nbytes < int(peak.split()[0]) * 1024 - empty < 1.6 * nbytes
        assert nbytes < overview(server, "ada").memory_used < 1.1 * nbytes
        assert on_disk(server) < 1.1 * nbytes


def test_a_write_that_ends_sharing_must_fit_and_another_owner_is_not_affected(tmp_path):
    with TeamServer(tmp_path, "--disk-quota", 6 * MIB) as server:
        ada, bob = map(server.connect, USERS)
        base = ada.workspace("base")
        base.feed("x", np.ones(4 * MIB, np.uint8))
        base.share("bob")
        fork, theirs = base.fork("fork"), bob.workspace("ada/base").fork("theirs")
        before = [charged(server, user) for user in USERS]

        @fork.function
        def write_a_part():
            fork["x"][3] = 0

        for write in write_a_part, lambda: fork.feed("x", np.zeros(4 * MIB, np.uint8)):
            with pytest.raises(ob.QuotaError, match="needs 4,194,304 bytes, and ada's disk quota"):
                write()
        assert fork.fetch("x").all()
        assert [charged(server, user) for user in USERS] == before

        ada.delete_workspace("base")
        write_a_part()
        ada.delete_workspace("fork")
        assert [charged(server, user) for user in USERS] == [(0, 0), before[1]]
        assert theirs.fetch("x").all()


def in_one_file(ws, **sizes):
    """Make blobs in one commit, so that they are saved together."""

    @ws.function
    def fill():
        for name, nbytes in sizes.items():
            ws[name] = ob.broadcast_to(ws["seed"], (nbytes,)) + len(name)

    ws.feed("seed", np.uint8(0))
    fill()
    ws.save()


def test_checkpoints_share_a_frozen_blob_that_was_saved_beside_a_larger_one(tmp_path):
    with TeamServer(tmp_path) as server:
        ws = server.connect("ada").workspace("base")
        in_one_file(ws, frozen=MIB, w=2 * MIB)
        for number in range(6):
            ws.checkpoint(f"c{number}")
            ws.feed("w", np.full(2 * MIB, number, np.uint8))
            ws.save()
        # The first checkpoint has the file of both, and all later ones share one more copy.
        assert on_disk(server) < (7 * 2 + 2 + 0.1) * MIB


def test_forks_have_one_copy_of_what_they_keep_of_a_file(tmp_path):
    with TeamServer(tmp_path) as server:
        base = server.connect("ada").workspace("base")
        in_one_file(base, data=MIB, w=2 * MIB)
        forks = [base.fork(name) for name in "abcdef"]
        for fork in forks[:4]:
            fork.delete("w")
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda fork: fork.save(), forks[:4]))
        restart(server)
        for fork in forks[4:]:
            fork.delete("w")
            fork.save()
        assert on_disk(server) < 4.1 * MIB
        server.connect("ada").delete_workspace("base")
        assert on_disk(server) < 1.1 * MIB
        restart(server)
        assert all((fork.fetch("data") == 4).all() for fork in forks)


@pytest.mark.parametrize("kept_by", ["origin", "origin's checkpoint", "own checkpoint"])
def test_a_small_blob_does_not_keep_a_large_file_on_disk(tmp_path, kept_by):
    with TeamServer(tmp_path) as server:
        ada = server.connect("ada")
        ws = base = ada.workspace("base")
        in_one_file(base, small=100, large=4 * MIB)
        base.checkpoint("start")
        if kept_by != "own checkpoint":
            ws = base.fork("fork", checkpoint=... if kept_by == "origin" else "start")
        ws.delete("large")
        ws.save()
        base.delete_checkpoint("start") if ws is base else ada.delete_workspace("base")
        assert on_disk(server) < charged(server, "ada")[1] < MIB
        restart(server)
        assert (ws.fetch("small") == 5).all()


def test_forks_of_one_checkpoint_share_memory_with_a_restart_between_them(tmp_path):
    with TeamServer(tmp_path) as server:
        base = server.connect("ada").workspace("base")
        base.feed("x", np.ones(4 * MIB, np.uint8))
        base.checkpoint("start")
        base.delete("x")
        first = base.fork("first", checkpoint="start")
        restart(server)
        first.feed("other", np.float32(0))  # It is loaded and saved while no other has the value.
        first.save()
        second = base.fork("second", checkpoint="start")
        assert 4 * MIB < charged(server, "ada")[0] < 4.1 * MIB
        restart(server)
        assert first.fetch("x", 0) == second.fetch("x", 0) == 1
        assert 4 * MIB < charged(server, "ada")[0] < 4.1 * MIB


def test_a_restore_of_what_a_fork_has_needs_no_room(tmp_path):
    with TeamServer(tmp_path, "--disk-quota", 10 * MIB, "--quota", 6 * MIB) as server:
        base = server.connect("ada").workspace("base")
        base.feed("x", np.ones(4 * MIB, np.uint8))
        base.checkpoint("start")
        fork = base.fork("fork")
        base.delete("x")
        base.restore("start")
        assert base.fetch("x", 0) == fork.fetch("x", 0) == 1
        assert charged(server, "ada")[0] < 4.1 * MIB


def test_eager_reads_of_one_value_are_charged_once(tmp_path):
    with TeamServer(tmp_path, "--quota", QUOTA) as server:
        ada = server.connect("ada")
        data = ada.workspace("data")
        data.feed("x", np.ones(4 * MIB, np.uint8))
        data.checkpoint("start")
        reads = [data["x"] for _ in range(3)]
        assert [x[0].item() for x in reads] == [1] * 3
        data.feed("x", np.zeros(4 * MIB, np.uint8))
        assert 8 * MIB < charged(server, "ada")[0] < 8.1 * MIB
        data.restore("start")  # It reads a second copy, which is charged too.
        assert 8 * MIB < charged(server, "ada")[0] < 8.1 * MIB


def test_an_eager_read_costs_nothing_when_the_owners_quota_unloads_the_blob(tmp_path):
    with TeamServer(tmp_path, "--quota", QUOTA) as server:
        ada, bob = map(server.connect, USERS)
        data = ada.workspace("data")
        data.feed("x", np.ones(10 * MIB, np.uint8))
        data.share("bob")
        reads = [bob.workspace("ada/data")["x"] for _ in range(3)]
        assert [x[0].item() for x in reads] == [1] * 3
        ada.workspace("filler").feed("x", np.zeros(10 * MIB, np.uint8))
        assert charged(server, "ada")[0] < 10.1 * MIB
        assert charged(server, "bob")[0] < MIB


def test_a_blob_that_is_held_while_it_is_unloaded_is_in_memory_once(tmp_path):
    with TeamServer(tmp_path, "--quota", QUOTA) as server:
        ada = server.connect("ada")
        data = ada.workspace("data")
        data.feed("x", np.ones(6 * MIB, np.uint8))
        data.feed("ballast", np.ones(7 * MIB, np.uint8))
        reads = [data["x"] for _ in range(3)]
        assert [x[0].item() for x in reads] == [1] * 3
        ada.workspace("filler").feed("x", np.zeros(8 * MIB, np.uint8))
        assert 14 * MIB < charged(server, "ada")[0] < 14.1 * MIB

        ada.delete_workspace("filler")
        data.feed("y", np.float32(0))
        assert 13 * MIB < charged(server, "ada")[0] < 13.1 * MIB
        data.delete("ballast")
        data["x"][0] = 2
        assert (data.fetch("x", 0), reads[0][0].item()) == (2, 1)
