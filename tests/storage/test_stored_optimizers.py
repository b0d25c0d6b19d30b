"""What the first release's optimizers stored must resume. Never change the sample to pass."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import outboard as ob
from support.servers import TeamServer

sample = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("optimizer_sample.py"))))
NEXT_LOSSES = json.loads((sample.SAMPLE / "next_losses.json").read_text())


@pytest.fixture(scope="module")
def ada(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    shutil.copytree(sample.SAMPLE / "workspaces", data / "workspaces")
    server = TeamServer(data)
    server.token("ada")  # before the start, which ends the jobs of users who are gone
    with server:
        yield server.connect("ada")


def as_released(client, name):
    ws = client.workspace(name)
    ws.restore("stopped")
    return ws


def test_a_running_job_goes_on_and_obeys_the_optimizer_that_is_built_again(ada):
    ws = ada.workspace("job")
    (job,) = ws.jobs()
    optimizer, _ = sample.adamw(ws)
    optimizer.lr = 0
    weight, before = ws.fetch("head.weight"), job.steps_done
    while job.steps_done < before + 2:
        assert job.status == "running"
    job.cancel()
    assert optimizer.steps == job.steps_done
    np.testing.assert_array_equal(ws.fetch("head.weight"), weight)


@pytest.mark.parametrize("script", sample.SCRIPTS, ids=lambda script: script.__name__)
@pytest.mark.parametrize("order", ["script", "saved function between", "restored after building"])
def test_training_resumes_with_the_same_losses(ada, script, order):
    ws = as_released(ada, script.__name__)
    optimizer, step = script(ws)
    assert (optimizer.resumed, optimizer.steps) == (True, sample.STEPS)
    if order == "restored after building":
        ws.restore("stopped")
    losses = [step(), ws.load_function("step")() if "saved" in order else step(), script(ws)[1]()]
    np.testing.assert_allclose(losses, NEXT_LOSSES[script.__name__], rtol=1e-6)


def test_the_parameter_that_holds_the_counter_can_be_frozen_at_once(ada):
    def weights_after_freezing(builds_whole_first):
        ws = as_released(ada, "adamw")
        body, head, loss_of = sample.network(ws)
        both = body.parameters + head.parameters
        if builds_whole_first:
            ob.optim.AdamW(ws, both, lr=0.1)
        for names in (head.parameters, both):
            optimizer = ob.optim.AdamW(ws, names, lr=0.1)
            sample.training(ws, loss_of, optimizer)[1]()
        assert optimizer.steps == sample.STEPS + 1
        return {name: ws.fetch(name).tolist() for name in both}

    assert weights_after_freezing(False) == weights_after_freezing(True)
