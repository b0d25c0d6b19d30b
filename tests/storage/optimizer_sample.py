"""Training scripts whose workspaces, as the first release left them, are in optimizers/.

Running this file with that release wrote the folder, and the losses that came next. They never
change. Each script gives its first optimizer and its training step.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import outboard as ob

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.servers import TeamServer

SAMPLE = Path(__file__).parent / "optimizers"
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

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, TeamServer(Path(scratch, "data")) as server:
        client, next_losses = server.connect("ada"), {}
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
        assert server.stop() == 0
        shutil.copytree(server.data / "workspaces", SAMPLE / "workspaces")
        (SAMPLE / "next_losses.json").write_text(json.dumps(next_losses, indent=2) + "\n")
