"""A sweep: forks that train on one data set, which is in another workspace."""

from pathlib import Path

import numpy as np

import outboard as ob
from support.jobs import eventually
from support.meters import overview, resident_bytes
from support.servers import TeamServer, need_module

RATES = 0.001, 0.01, 0.1
IMAGES, SIDE = 25_600, 64  # 100 MiB


def model_in(ws):
    linear = ob.nn.Linear(ws, "linear", 16 * 16, 2)
    return ob.nn.Sequential(lambda x: x.reshape(-1, 16 * 16) / 255 - 0.5, linear)


def start(ws, data, rate):
    model = model_in(ws)
    optimizer = ob.optim.AdamW(ws, model.parameters, lr=rate)
    epochs = ob.data.Epochs(ws, "order", batch_size=16)

    @ws.function
    def step():
        images, labels = epochs.next(data["images"], data["labels"])
        loss = ob.cross_entropy(model(ob.data.random_flip(ob.data.random_crop(images, 16))), labels)
        optimizer.minimize(loss)
        return loss

    def evaluate():
        return ob.cross_entropy(model(data["images"][:200, :, :16, :16]), data["labels"][:200])

    options = {"evaluate": evaluate, "evaluate_every": 50, "keep_best": True, "patience": 5}
    return step.start(steps=600, every=25, name=f"lr-{rate}", **options)


def outcome(client, job):
    history = [(entry.step, entry.result, entry.evaluation) for entry in job.wait().history()]
    best = client.workspace(job.workspace).fork("best", checkpoint=job.best.checkpoint)
    blobs = {name: best.fetch(name).tobytes() for name in best.blobs()}
    client.delete_workspace("best")
    return history, job.best, job.stopped_early, blobs


def test_three_forks_train_on_one_data_set_through_a_kill(tmp_path):
    events = need_module("tensorboard.backend.event_processing.event_multiplexer")
    generator = np.random.default_rng(0)
    labels = generator.integers(0, 2, IMAGES)
    images = generator.integers(0, 200, (IMAGES, 1, SIDE, SIDE), np.uint8)
    images[labels == 1] += 20

    with TeamServer(tmp_path / "data") as server:
        ada, bob = server.connect("ada"), server.connect("bob")
        empty = resident_bytes(server)
        theirs = bob.workspace("pictures")
        theirs.feed("images", images), theirs.feed("labels", labels)
        theirs.share("ada")
        data, base = ada.workspace("bob/pictures"), ada.workspace("base")
        base.seed(0)
        model_in(base)
        unbroken = [start(base.fork(f"unbroken {rate}"), data, rate) for rate in RATES]
        expected = [outcome(ada, job) for job in unbroken]
        assert len({best for _, best, _, _ in expected}) == 3

        jobs = [start(base.fork(f"killed {rate}"), data, rate) for rate in RATES]
        eventually(lambda: all(job.best and job.steps_done > 60 for job in jobs))
        assert "running" in {job.status for job in jobs}
        server.kill()
        server.start()
        assert [outcome(ada, job) for job in jobs] == expected

        peak = Path(f"/proc/{server.process.pid}/status").read_text().partition("VmHWM:")[2]
        assert images.nbytes < int(peak.split()[0]) * 1024 - empty < 1.6 * images.nbytes
        assert images.nbytes < overview(server, "ada").memory_used < 1.1 * images.nbytes
        ob.export_curves(jobs, tensorboard=tmp_path / "runs")

    reader = events.EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "runs")).Reload()
    for run, (history, *_) in zip(sorted(reader.Runs()), expected, strict=True):
        evaluations = [(step, value) for step, _, value in history if value is not None]
        assert [(each.step, each.value) for each in reader.Scalars(run, "eval")] == evaluations
