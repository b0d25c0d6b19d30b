"""Kill a server at random moments, and check what comes back against a simple model.

Each of a few clients steps, saves, checkpoints, restores, forks and deletes in a workspace of its
own. All of a workspace's blobs follow from one counter, so a mixture of two states shows. After
each kill, a workspace must be in a state that it went through at or after its last acknowledged
save, and its client must be told exactly if an acknowledged change is gone.
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import outboard as ob
from outboard import cli

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.servers import TeamServer

SIZES = {"count": 1, "weights": 300_000, "bias": 1000} | {f"small{n}": 3 for n in range(8)}
FROZEN = np.arange(200_000)
ACTIONS = {"step": 8, "save": 6, "checkpoint": 2, "restore": 1, "forget": 1, "fork": 1}
WRITING = {"save", "checkpoint", "restore", "fork"}


PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "pytest",
        "outboard.cli",
        "outboard_server.service.server",
        "outboard_server.service.servicers.models",
    ]
)


def serve(arguments, output):
    os.dup2(output.fileno(), sys.stdout.fileno())
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    sys.argv[1:] = arguments
    cli.main()


class ForkedServer(TeamServer):
    """Forked from a process that has done the imports, which are most of a start's time."""

    def start(self):
        arguments = ["serve", "--device", "cpu", "--listen", self.address, "--data", str(self.data)]
        ours, theirs = PROCESSES.Pipe(duplex=False)
        with ours, theirs:
            self.process = PROCESSES.Process(target=serve, args=(arguments, theirs), daemon=True)
            self.process.start()
            theirs.close()
            with open(ours.fileno(), closefd=False) as output:
                line = output.readline()
        assert line.startswith("listening on "), "the server does not start"
        self.address = line.split()[-1]

    def kill(self):
        self.process.kill()
        self.process.join()


def count_in(ws):
    """The workspace's counter, if all else agrees with it."""
    count = int(ws.fetch("count")[0])
    assert ws.blobs().keys() == {*SIZES, "frozen"}, f"{ws} has lost blobs"
    for name, size in SIZES.items():
        assert np.array_equal(ws.fetch(name), np.arange(size) + count), f"{ws} is torn at {name}"
    assert np.array_equal(ws.fetch("frozen"), FROZEN)
    return count


class User:
    """A client, and its model: for each thing, the states that a crash may leave it in."""

    def __init__(self, server, name, chance):
        self.client = server.connect(name, reconnect=0)
        self.ws = ws = self.client.workspace("work")
        self.chance = chance
        for blob, size in SIZES.items():
            ws.feed(blob, np.arange(size))
        ws.feed("frozen", FROZEN)
        ws.save()
        self.count = 0  # as last acknowledged
        self.coming = 0  # as it will be if the last change that was sent arrives
        self.counts = {0}  # acknowledged since the last save
        self.checkpoints = {name: {None} for name in "abc"}  # None for absent
        self.forks = {None}
        self.fresh = itertools.count(1)
        self.tally = collections.Counter()

        @ws.function
        def add(amount):
            for blob in sorted(SIZES.keys() - {"weights"}):
                ws[blob] = ws[blob] + amount
            # These are written in place, so a snapshot that saw a step half done would be torn.
            for start in range(0, SIZES["weights"], 30_000):
                ws["weights"][start : start + 30_000] += amount

        self.add = add

    def work(self, progress):
        """Until the server dies."""
        while True:
            (action,) = self.chance.choices(list(ACTIONS), list(ACTIONS.values()))
            try:
                getattr(self, action)(self.chance.choice(list(self.checkpoints)))
            except ob.UnavailableError:
                self.tally["calls that write, cut short"] += action in WRITING
                return
            self.tally[f"acknowledged {action}s"] += 1
            progress.release()

    def step(self, _):
        self.coming = next(self.fresh)
        self.add(np.array(self.coming - self.count))
        self.count = self.coming
        self.counts.add(self.count)

    def save(self, _):
        self.ws.save()
        self.counts = {self.count}

    def checkpoint(self, name):
        self.checkpoints[name].add(self.count)
        self.ws.checkpoint(name, replace=True)
        self.checkpoints[name], self.counts = {self.count}, {self.count}

    def restore(self, name):
        if (count := min(self.checkpoints[name])) is not None:
            self.coming = count
            self.ws.restore(name)
            self.count, self.counts = count, {count}

    def forget(self, name):
        if None not in self.checkpoints[name]:
            self.checkpoints[name].add(None)
            self.ws.delete_checkpoint(name)
            self.checkpoints[name] = {None}

    def fork(self, _):
        """Or delete the fork, if there is one."""
        self.forks.add(outcome := self.count if None in self.forks else None)
        self.client.delete_workspace("fork") if outcome is None else self.ws.fork("fork")
        self.forks = {outcome}

    def check(self):
        was_told = self.reconnect()
        count = count_in(self.ws)
        assert count in {*self.counts, self.coming}, f"{count} is not in {self.counts}"
        is_rolled_back = count in self.counts - {self.count}
        if not (is_rolled_back and count == self.coming):  # a restore may have led there too
            assert was_told == is_rolled_back, f"at {count} after {self.count}: {was_told=}"
        self.tally["rollbacks reported"] += was_told

        fork = (
            count_in(self.client.workspace("fork")) if "fork" in self.client.workspaces() else None
        )
        assert fork in self.forks, f"the fork is at {fork}, none of {self.forks}"
        self.forks = {fork}

        self.ws.checkpoint("checked", replace=True)
        listed = {checkpoint.name for checkpoint in self.ws.checkpoints()}
        for name, possible in self.checkpoints.items():
            found = None
            if name in listed:
                self.ws.restore(name)
                found = count_in(self.ws)
            assert found in possible, f"the checkpoint is at {found}, none of {possible}"
            self.checkpoints[name] = {found}
        self.ws.restore("checked")
        self.count, self.coming, self.counts = count, count, {count}

    def reconnect(self):
        """Whether the first call to get through reports a rollback."""
        for _ in range(1000):
            with contextlib.suppress(ob.UnavailableError):
                try:
                    self.ws.blobs()
                except ob.RolledBackError:
                    return True
                return False
            time.sleep(0.02)
        raise AssertionError("the server is not back")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, tally = random.Random(options.seed), collections.Counter()
    with (
        tempfile.TemporaryDirectory() as data,
        ThreadPoolExecutor() as threads,
        ForkedServer(data) as server,
    ):
        users = [User(server, f"user{n}", random.Random(chance.random())) for n in range(3)]
        for _ in range(options.kills):
            progress = threading.Semaphore(0)
            working = [threads.submit(user.work, progress) for user in users]
            for _ in range(chance.randrange(25)):  # as much happens on a slow machine
                progress.acquire(timeout=5)
            time.sleep(chance.uniform(0, 0.05))
            server.kill()
            for each in working:
                each.result()
            before = set(server.data.glob("workspaces/**/*"))
            server.start()
            tally["kills that left a write unfinished"] += any(not p.exists() for p in before)
            assert not list(server.data.glob("workspaces/**/*.tmp"))
            list(threads.map(User.check, users))
    print(f"{options.kills} kills: nothing torn, and nothing lost that was saved")
    for what, number in sorted(sum((user.tally for user in users), tally).items()):
        print(f"{number:6} {what}")


if __name__ == "__main__":
    main()
