"""Wrote release/, a whole data folder and a login as commit 3cb9eff, the first release, left them.

Running this file with that release on the path wrote the folder, the tokens, and the losses that
came next. They never change. Each training script gives its first optimizer and its step.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import outboard as ob

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.servers import TeamServer

SAMPLE = Path(__file__).parent / "release"
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
STEPS = 3  # before the snapshot, and after it
JOB_STEPS = 10**12


def network(ws):
    body, head = ob.nn.Linear(ws, "body", 3, 4), ob.nn.Linear(ws, "head", 4, 1)
    return body, head, lambda: ((head(ob.tanh(body(X))) - X[:, :1] ** 2) ** 2).mean()


def training(ws, loss_of, *optimizers):
    @ws.function
    def step():
        for optimizer in optimizers:
            optimizer.minimize(loss := loss_of())
        return loss

    return optimizers[0], step


def adamw(ws):
    body, head, loss_of = network(ws)
    options = {"schedule": ob.optim.with_warmup(10), "max_grad_norm": 0.5}
    optimizer = ob.optim.AdamW(ws, head.parameters + body.parameters, lr=0.1, **options)
    return training(ws, loss_of, optimizer)


def plain_sgd(ws):
    body, head, loss_of = network(ws)
    schedule = ob.optim.step_decay(2, 0.5)
    both = ob.optim.SGD(ws, body.parameters + head.parameters, lr=0.2, schedule=schedule)
    return training(ws, loss_of, both, ob.optim.SGD(ws, head.parameters, 0.1, schedule=schedule))


def interleaved(ws):
    *_, loss_of = network(ws)
    weights = ob.optim.Adam(ws, ["body.weight", "head.weight"], lr=0.05)
    biases = ob.optim.Adam(ws, ["body.bias", "head.bias"], lr=0.01)
    named = ob.optim.SGD(ws, ["head.weight"], 0.1, momentum=0.9, name="extra")
    return training(ws, loss_of, weights, biases, biases, named)


SCRIPTS = [adamw, plain_sgd, interleaved]

USERS = {
    "ada": ["--admin"],
    "bo": ["--quota", "1MB", "--disk-quota", "2MB"],
    "cy": [],  # who is removed
    "di": [],  # whose token is rotated
}


def outboard(*arguments):
    return subprocess.check_output([sys.executable, "-m", "outboard", *arguments], text=True)


def train(client):
    next_losses = {}
    for script in SCRIPTS:
        ws = client.workspace(script.__name__)
        ws.seed(0)
        _, step = script(ws)
        step.save("step")
        for _ in range(STEPS):
            step()
        ws.checkpoint("stopped")
        next_losses[script.__name__] = [float(step()) for _ in range(STEPS)]
        ws.restore("stopped")
    adamw(client.workspace("job"))[1].start(steps=JOB_STEPS, every=JOB_STEPS)
    return next_losses


def fill(server):
    tokens = {name: outboard("user", "add", name, *USERS[name]).strip() for name in USERS}
    invitation = outboard("user", "rotate", "ada", "--invite", server.address, "--tls")
    outboard(*invitation.split()[1:])
    del tokens["ada"]  # her login has the new one
    with ob.connect() as ada:
        next_losses = train(ada)
        ada.workspace("adamw").share("bo", "read")
        ada.workspace("adamw").fork("fork").share("bo", "write")
    with ob.connect(token=tokens["cy"]) as cy:
        cy.workspace("left").feed("x", X)
    outboard("user", "remove", "cy")
    tokens["di, revoked"], tokens["di"] = tokens["di"], outboard("user", "rotate", "di").strip()
    return {"tokens": tokens, "next_losses": next_losses}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OUTBOARD_DATA"] = f"{scratch}/data"
        os.environ["OUTBOARD_LOGIN_FILE"] = f"{scratch}/login"
        with TeamServer(os.environ["OUTBOARD_DATA"], "--tls") as server:
            facts = fill(server)
            assert server.stop() == 0
        Path(scratch, "facts.json").write_text(json.dumps(facts, indent=2) + "\n")
        shutil.copytree(scratch, SAMPLE)
