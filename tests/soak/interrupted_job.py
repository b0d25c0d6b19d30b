"""Kills a server again and again under a training job, and compares it with an unbroken one."""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import outboard as ob

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.servers import TeamServer


def start_training(ws, steps):
    """With dropout on the workspace's stream, and batches drawn from a seeded one."""
    ws.seed(1)
    data = np.random.default_rng(0).standard_normal((64, 8), np.float32)
    ws.feed("x", data)
    hidden, output = ob.nn.Linear(ws, "hidden", 8, 16), ob.nn.Linear(ws, "output", 16, 2)
    dropout = ob.nn.Dropout(0.3)
    optimizer = ob.optim.AdamW(ws, [*hidden.parameters, *output.parameters], lr=0.01)

    @ws.function
    def step(labels):
        rows = ob.random.permutation(64, seed=7)[:16]
        features = dropout(ob.tanh(hidden(ws["x"][rows])), training=True)
        loss = ob.cross_entropy(output(features), labels[rows])
        optimizer.minimize(loss)
        return loss

    return step.start((data[:, 0] * data[:, 1] > 0).astype(np.int64), steps=steps)


def outcome(ws, job):
    losses = np.array(job.wait().results())
    return {"losses": losses} | {name: ws.fetch(name) for name in ws.blobs()}


def soak(data, kills, steps, seed=0):
    """Gives the number of kills that hit the running job, and of the steps that it did again."""
    chance = random.Random(seed)
    hits = redone = 0
    with TeamServer(data) as server:
        client = server.connect("ada")
        ws = client.workspace("unbroken")
        expected = outcome(ws, start_training(ws, steps))

        ws = client.workspace("broken")
        job = start_training(ws, steps)
        for kill in range(kills):
            target = (kill + chance.random()) * steps / (2 * kills)
            while job.steps_done < target:
                time.sleep(0.002)
            if kill % 3:  # otherwise the job falls back to an earlier snapshot, or to its start
                ws.save()
            time.sleep(chance.uniform(0.02, 0.05))
            hits, before = hits + (job.status == "running"), job.steps_done
            server.kill()
            server.start()
            redone += max(0, before - job.steps_done)
        actual = outcome(ws, job)

    assert actual.keys() == expected.keys()
    assert len(actual["losses"]) == steps
    for name, value in expected.items():
        np.testing.assert_array_equal(actual[name], value, err_msg=name)
    return hits, redone


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        hits, redone = soak(folder, **vars(parser.parse_args()))
    print(f"{hits} kills hit the job, which did at least {redone} steps again: the same bits")
